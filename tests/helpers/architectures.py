"""Tiny random models of any architecture, with the tests' tokenizer."""

from scripts.sweep_architectures import save_random_model
from tests.helpers.tiny import make_tokenizer


def save_family(folder, family, **changes):
    """Returns the folder, and the model as transformers loads it with eager attention."""
    model = save_random_model(family, str(folder), **changes)
    make_tokenizer().save_pretrained(folder)
    return str(folder), model
