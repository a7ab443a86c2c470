"""The schemes that servers compute in: their arithmetic, the layers that they cover, and training under them."""
