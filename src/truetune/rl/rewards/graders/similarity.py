"""The metrics of `text_similarity`, each from the library that defines it, and each from 0 to 1."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np

from truetune.endpoint import Endpoint, EndpointError
from truetune.errors import InputError, require

Pairs = Sequence[tuple[str, str]]  # a text and its reference
Similarity = Callable[[Pairs], list[float]]

EMBEDDING_MODEL = "text-embedding-3-large"
# Chinese and Japanese have no spaces, so a character is a word. rouge-score's own tokenizer keeps ASCII alone.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_TEXTS_A_REQUEST = 64


def text_similarity(metric: str) -> Similarity:
    """Return the function of a metric that needs no model."""
    if metric.startswith("rouge"):
        of_pair = _rouge(metric)
    else:
        of_pair = {"fuzzy_match": _fuzzy_match, "bleu": _bleu, "gleu": _gleu, "meteor": _meteor}[metric]()
    return lambda pairs: [min(float(of_pair(text, reference)), 1.0) for text, reference in pairs]


def cosine_similarity(endpoint: Endpoint, pairs: Pairs) -> list[float]:
    """Return the cosine between the embeddings of each pair. An empty text is like nothing."""
    texts = list(dict.fromkeys(text for pair in pairs for text in pair if text.strip()))
    batches = [texts[start : start + _TEXTS_A_REQUEST] for start in range(0, len(texts), _TEXTS_A_REQUEST)]
    answers = endpoint.post_all("embeddings", [{"model": EMBEDDING_MODEL, "input": batch} for batch in batches])
    vectors: dict[str, np.ndarray] = {}
    try:
        for batch, answer in zip(batches, answers, strict=True):
            by_index = {entry["index"]: np.array(entry["embedding"], dtype=float) for entry in answer["data"]}
            vectors |= {text: by_index[at] / np.linalg.norm(by_index[at]) for at, text in enumerate(batch)}
    except (LookupError, TypeError, ValueError):
        raise EndpointError(f"{endpoint.url}/embeddings did not give an embedding for each text.") from None
    return [float(np.sum(vectors.get(text, 0) * vectors.get(reference, 0))) for text, reference in pairs]


_require = partial(require, extra="graders", purpose="A text_similarity grader")


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _fuzzy_match() -> Callable[[str, str], float]:
    rapidfuzz = _require("rapidfuzz")
    ratio = partial(rapidfuzz.fuzz.WRatio, processor=rapidfuzz.utils.default_process)
    return lambda text, reference: ratio(text, reference) / 100


def _bleu() -> Callable[[str, str], float]:
    bleu = _require("sacrebleu").BLEU(effective_order=True)
    spaced = partial(re.compile(f"([{_UNSPACED}])").sub, r" \1 ")
    return lambda text, reference: bleu.sentence_score(spaced(text), [spaced(reference)]).score / 100


def _gleu() -> Callable[[str, str], float]:
    gleu = _require("nltk.translate.gleu_score").sentence_gleu
    return lambda text, reference: gleu([_words(reference)], _words(text))


def _meteor() -> Callable[[str, str], float]:
    meteor = _require("nltk.translate.meteor_score").single_meteor_score
    try:
        meteor(["big"], ["large"])
    except LookupError:
        raise InputError("meteor needs WordNet's synonyms. Get them with: python -m nltk.downloader wordnet") from None
    return lambda text, reference: meteor(_words(reference), _words(text))


def _rouge(metric: str) -> Callable[[str, str], float]:
    kind = "rouge" + metric.removeprefix("rouge_").upper()
    scorer = _require("rouge_score.rouge_scorer").RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=_words))
    return lambda text, reference: scorer.score(reference, text)[kind].fmeasure
