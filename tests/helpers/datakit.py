"""Prepare rows in-process, and read the result as text."""

import importlib.util
import re
from pathlib import Path

from tests.helpers.notices import said_notices
from tests.helpers.tiny import make_tokenizer
from truetune.config import RunConfig
from truetune.config.sources import parse_sources
from truetune.core.prompting import Prompting
from truetune.data.preparation import prepare
from truetune.data.row_encoder import RowEncoder

TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
STOCK_TEMPLATES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja") if "_training" not in path.stem)
VISION_TEMPLATES = ("idefics2", "idefics3", "llava_next", "smolvlm", "smolvlm_v2")  # they take content as parts
_MARKER = re.compile(r"<\|[^<>\s]+?\|>|<｜[^<>\s]+?｜>|<\|?/?\w+\|?>|\[/?[A-Z_]{3,}\]|\[gMASK\]")


def stock_tokenizer(name):
    """The tiny tokenizer with one of TRL's templates, and with every marker in it as a token."""
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (TRL_TEMPLATES / f"{name}.jinja").read_text()
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": "<eos>"})
    sample = (
        "" if name in VISION_TEMPLATES else tokenizer.apply_chat_template([user("a"), assistant("b")], tokenize=False)
    )
    tokenizer.add_tokens(sorted(set(_MARKER.findall(tokenizer.chat_template + sample))), special_tokens=True)
    return tokenizer


def config_for(data, eval_data=None, **settings):
    held_out = parse_sources("eval_data", eval_data) if eval_data else ()
    return RunConfig.of(data=parse_sources("data", data), eval_data=held_out, **{"max_length": 4096} | settings)


def encoder_for(data, tokenizer, vocabulary=0, context=None, **settings):
    config = config_for(data, **settings)
    prompting = Prompting(tokenizer, config.data.chat_template_kwargs or {}, config.data.system_prompt)
    return RowEncoder.of(config, prompting, vocabulary, context)


def prepared(data, tokenizer, **settings):
    """The prepared data, and the notices as one string."""
    with said_notices() as notices:
        return prepare(encoder_for(data, tokenizer, **settings)), "\n".join(notices)


def tree_of(row, tokenizer, **settings):
    return prepared([row], tokenizer, **settings)[0].train[0]


def contents(examples):
    return [answers(examples[index]) for index in range(len(examples))]


def answers(tree):
    """Each run of trained tokens, with all the tokens before it."""
    found = []
    for path in tree.paths:
        marks = "".join("01"[int(mark)] for mark in path.trained)
        tokens = path.tokens.tolist()
        found += [(tokens[: run.start()], tokens[run.start() : run.end()]) for run in re.finditer("1+", marks)]
    return found


def trained_texts(tree, tokenizer):
    return [tokenizer.decode(ids) for _, ids in answers(tree)]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}
