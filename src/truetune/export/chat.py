"""The released home of `Chat`."""

from truetune.inference.chat import Chat, check_sampling

__all__ = ["Chat", "check_sampling"]
