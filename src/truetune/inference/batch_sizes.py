"""How much the sampler gives a device at once. The memory plan counts with the same figures."""


def default_rows(device_type: str) -> int:
    """Return how many completions a device writes at once."""
    return 256 if device_type == "cuda" else 64


def prefill_tokens(device_type: str) -> int:
    """Return the prompt tokens of one pass, unless a single prompt is longer."""
    return 16384 if device_type == "cuda" else 1024
