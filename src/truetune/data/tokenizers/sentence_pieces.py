"""A bare SentencePiece model as a Hugging Face tokenizer that gives the same ids.

transformers converts one only by way of a family's class, which brings that family's normalisation and special
tokens. Here all of it comes from the file.
"""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from truetune.errors import InputError, require

_SPACE = "▁"
# Kinds of model, and of piece, in SentencePiece's own numbers.
_UNIGRAM = 1
_BPE = 2
_NORMAL = 1
_CONTROL = 3
_USER_DEFINED = 4


def convert(path: Path) -> PreTrainedTokenizerFast:
    """Return the tokenizer of a .model file."""
    schema = require("sentencepiece.sentencepiece_model_pb2", "sentencepiece", "A SentencePiece tokenizer")
    proto = schema.ModelProto.FromString(path.read_bytes())
    spec = proto.trainer_spec
    if not proto.pieces or spec.model_type not in (_UNIGRAM, _BPE) or spec.treat_whitespace_as_suffix:
        raise InputError(f"{path} is not a unigram or BPE SentencePiece model with spaces as prefixes.")
    tokenizer = Tokenizer(_model(proto))
    tokenizer.normalizer = _normalizer(proto.normalizer_spec)
    if spec.split_by_whitespace and not spec.allow_whitespace_only_pieces:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(_SPACE, "merged_with_next")
    strip = []
    if proto.normalizer_spec.add_dummy_prefix:
        strip = [decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    tokenizer.add_special_tokens([AddedToken(p.piece, normalized=False) for p in proto.pieces if p.type == _CONTROL])
    tokenizer.add_tokens([AddedToken(p.piece, normalized=False) for p in proto.pieces if p.type == _USER_DEFINED])
    ids = {role: getattr(spec, f"{role}_id") for role in ("bos", "eos", "unk", "pad")}
    roles = {f"{role}_token": proto.pieces[index].piece for role, index in ids.items() if index >= 0}
    start = roles.get("bos_token")
    if start:
        tokenizer.post_processor = processors.TemplateProcessing([start, "$A"], special_tokens=[(start, ids["bos"])])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


def _model(proto: Any) -> models.Model:
    spec = proto.trainer_spec
    if spec.model_type == _UNIGRAM:
        return models.Unigram([(p.piece, p.score) for p in proto.pieces], spec.unk_id, spec.byte_fallback)
    vocabulary = {p.piece: index for index, p in enumerate(proto.pieces)}
    by_priority = sorted((p for p in proto.pieces if p.type == _NORMAL), key=lambda p: -p.score)
    halves = ((p.piece[:cut], p.piece[cut:]) for p in by_priority for cut in range(1, len(p.piece)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    unknown = proto.pieces[spec.unk_id].piece
    return models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=spec.byte_fallback)


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
