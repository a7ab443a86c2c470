"""The sampler behind OpenAI's HTTP API."""
