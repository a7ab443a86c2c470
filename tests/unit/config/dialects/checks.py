from transformers import AutoTokenizer

import truetune


def assert_has(settings, **expected):
    assert {name: getattr(settings, name) for name in expected} == expected


def texts(settings):
    """Of each row, its whole text and its trained text."""
    tokenizer, found = AutoTokenizer.from_pretrained(settings.model), []
    for record in truetune.inspect(settings).records():
        for sequence in record["sequences"]:
            ids, trained = sequence["input_ids"], sequence["trained"]
            found.append(
                (tokenizer.decode(ids), tokenizer.decode([i for i, on in zip(ids, trained, strict=True) if on]))
            )
    return found
