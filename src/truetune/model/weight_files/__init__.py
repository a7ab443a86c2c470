"""A model's weights as files: finding, downloading, reading, writing and fingerprinting them."""
