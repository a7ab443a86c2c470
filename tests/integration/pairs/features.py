"""The features that are paired, and the settings and files of a run that has one of each kind.

Objectives come from their registry. What an objective needs, such as a teacher, follows from its own attributes.
"""

import functools
import json
import random
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import truetune
from tests.helpers.tiny import make_tokenizer, save_model, sentence, sft_rows, write_jsonl
from tests.helpers.vision import picture, save_vision_model
from truetune.config import RunConfig, combinations
from truetune.config.rules import Fact
from truetune.data.pretraining.megatron import write_pair
from truetune.objectives import OBJECTIVES
from truetune.training import forgetting
from truetune.training.assessing import Assessor

LORA = {"lora_r": 4}
ADAPTERS = {
    "full": {},
    "lora": LORA | {"lora_dropout": 0.1},
    "dora": LORA | {"use_dora": True},
    "qlora": LORA | {"load_in_4bit": True},
    "qat": LORA | {"qat": "w4a16"},
    "new_tokens": LORA | {"new_tokens": ["peara", *(f"plum{number}" for number in range(100))]},  # past the last row
    "whole_modules": LORA | {"modules_to_save": ["embed_tokens"]},
    "continued": LORA,  # from an earlier adapter
}
LAYOUTS = {
    "one": {},
    "ddp": {},
    "fsdp": {"fsdp": True},
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "context": {"context_parallel_size": 2},
    "expert": {"expert_parallel_size": 2},
    "deepspeed": {"deepspeed": "zero.json"},  # stage 2 or 3, by the case's name
}
DATA = {"file": {}, "stream": {"streaming": True}, "blend": {}, "tools": {}, "images": {}, "megatron": {}}
FEATURES = {"objective": list(OBJECTIVES), "adapter": list(ADAPTERS), "layout": list(LAYOUTS), "data": list(DATA)}

_FACTS = {
    "dense": (),
    "experts": (Fact.ROUTERS, Fact.STACKED_EXPERTS),
    "gemma3": (Fact.MULTIMODAL,),
    "qwen3_vl": (Fact.MULTIMODAL,),
    "images": (Fact.IMAGES,),
    "megatron": (Fact.TOKEN_FILES,),
}
_OF_MESSAGES = ("chats", "preference pairs", "labelled answers", "texts with labels", "prompts")  # so tools and images
_EVERY_RUN = {
    "device": "cpu",
    "precision": "fp32",
    "max_steps": 2,
    "save_steps": 1,
    "batch_size": 3,
    "learning_rate": 0.02,
    "lr_scheduler_type": "constant",
    "adam_epsilon": 1e-4,  # or Adam would make full-sized steps of rounding errors
    "sample_max_new_tokens": 1,
}
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_THING = {"type": "object", "properties": {"thing": {"type": "string"}}, "required": ["thing"]}
TOOLS = [{"type": "function", "function": {"name": "weigh", "description": "Weigh a thing.", "parameters": _THING}}]


def weigh(thing: str) -> str:
    """Weigh a thing.

    Args:
        thing: What to weigh.
    """
    return "small"


def by_its_tokens(completion_ids, **_):
    """A reward that any other answer would change."""
    return [sum(token % 17 for token in ids) / 100 for ids in completion_ids]


@contextmanager
def short_verdicts():
    """Have a verdict read one of its general prompts, and write no answers. Those would be most of a run's time."""
    one_prompt = mock.patch.object(forgetting, "PROMPTS", forgetting.PROMPTS[:1])
    with one_prompt, mock.patch.object(Assessor, "_write", return_value={}):
        yield


class Case(NamedTuple):
    """One feature of each kind."""

    objective: str
    adapter: str
    layout: str
    data: str

    def __str__(self):
        return "-".join(self)

    @property
    def model(self):
        if self.data == "images":
            return "gemma3" if OBJECTIVES[self.objective].classifier else "qwen3_vl"  # which has no classifier
        return "experts" if self.layout == "expert" else "dense"

    @property
    def rows(self):
        """The kind of its rows. It is none of the objective's where that cannot read such data."""
        taken = OBJECTIVES[self.objective].rows
        if self.data in ("tools", "images"):
            return next((kind for kind in taken if kind in _OF_MESSAGES), "chats")
        return taken[0]

    def settings(self):
        """Return all its settings but the model and the data. Files go by their names within `Files`."""
        objective = OBJECTIVES[self.objective]
        settings = _EVERY_RUN | ADAPTERS[self.adapter] | LAYOUTS[self.layout] | DATA[self.data]
        settings |= {"objective": self.objective}
        settings |= {"max_length": 12} if objective.continues_text else {"system_prompt": "be quick"}
        if objective.imitates:
            settings[objective.frozen_setting] = "teacher"
        if objective.learns_from_rewards:
            settings |= {"reward_funcs": f"{__name__}:by_its_tokens", "num_generations": 2, "max_completion_length": 5}
            settings |= {"beta": 0.1}
        if objective.learns_from_rewards and self.data == "tools":
            settings["tools"] = f"{__name__}:weigh"
        return settings


@functools.cache
def refusal(case):
    """Return the reason for which the table, or else the objective's kinds of row, refuse a case. None if neither."""
    held = (Fact.TRAINING, Fact.HELD_OUT, *_FACTS[case.model], *_FACTS.get(case.data, ()))
    found = combinations.refusal(RunConfig.of(**case.settings()), {fact: fact in held for fact in Fact})
    if found:
        return found.text.rpartition(": ")[2].removesuffix(".")
    if case.rows not in OBJECTIVES[case.objective].rows:
        return f"cannot train objective {case.objective}"
    return None


class Files:
    """Tiny models and rows, each made once."""

    def __init__(self, root):
        self.root = root
        for stage in (2, 3):
            (root / f"zero{stage}.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
        for seed in range(4):
            picture(seed).save(root / f"{seed}.png")

    def settings(self, case, with_weights=True):
        """Return a case's settings. A model without its weights proves that a refusal read none."""
        settings = case.settings() | self._data(case)
        settings["model"] = self._start(case.model, case.adapter == "continued", with_weights)
        if "deepspeed" in settings:
            settings["deepspeed"] = str(self.root / f"zero{random.Random(str(case)).choice((2, 3))}.json")
        for name in [name for name, value in settings.items() if value == "teacher"]:
            settings[name] = (
                self._teacher(case.model, tuple(settings.get("new_tokens", ()))) if with_weights else settings["model"]
            )
        return settings

    @functools.cache  # noqa: B019
    def model(self, kind):
        folder = self.root / kind
        if Fact.MULTIMODAL in _FACTS[kind]:
            return save_vision_model(folder, kind)
        if kind == "experts":
            save_model(folder, "mixtral", hidden_size=64, num_local_experts=4, tie_word_embeddings=False)
        else:
            save_model(folder, "llama", hidden_size=64)
        (folder / "chat_template.jinja").write_text(_TEMPLATE)
        return str(folder)

    @functools.cache  # noqa: B019
    def _start(self, kind, continued, with_weights):
        base = self.model(kind)
        if not with_weights:
            base = self._copy_without_weights(base, f"{kind}-empty")
        if not continued:
            return base
        if with_weights:
            trainer = truetune.Trainer(model=base, learning_rate=0.02, precision="fp32", device="cpu", **LORA)
            trainer.forward_backward(sft_rows(2))
            trainer.optim_step()
            return str(trainer.save(self.root / f"{kind}-adapter"))
        adapter = self._copy_without_weights(self._start(kind, True, True), f"{kind}-adapter-empty")
        config = Path(adapter, "adapter_config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": base}))
        return adapter

    def _copy_without_weights(self, folder, name):
        left_out = shutil.ignore_patterns("*.safetensors", "*checksums.json", "fingerprints.json")
        return str(shutil.copytree(folder, self.root / name, ignore=left_out, dirs_exist_ok=True))

    @functools.cache  # noqa: B019
    def _teacher(self, kind, new_tokens):
        """It must know the tokens that its student is given."""
        if new_tokens:
            grown = truetune.Trainer(
                model=self._teacher(kind, ()), new_tokens=new_tokens, precision="fp32", device="cpu"
            )
            return str(grown.save(self.root / f"{kind}-grown-teacher"))
        folder = shutil.copytree(self.model(kind), self.root / f"{kind}-teacher")
        weights = load_file(Path(self.model(kind), "model.safetensors"))
        torch.manual_seed(1)
        moved = {name: weight + 0.05 * torch.randn_like(weight) for name, weight in weights.items()}
        save_file(moved, folder / "model.safetensors", {"format": "pt"})
        return str(folder)

    def _data(self, case):
        if case.data == "megatron":
            return {"data": self._token_pair(), "eval_fraction": 0.25}
        extra = case.data if case.data in ("tools", "images") else ""
        data, other, held_out = (self._rows(case.rows, extra, seed) for seed in range(3))
        if case.data == "blend":
            data = [{"path": data, "weight": 2}, {"path": other, "weight": 1}]
        return {"data": data, "eval_data": held_out}

    @functools.cache  # noqa: B019
    def _token_pair(self):
        tokenizer = make_tokenizer()
        documents = [np.array([*tokenizer.encode(row["completion"]), 2]) for row in sft_rows(16)]
        write_pair(self.root / "tokens", documents, len(tokenizer))
        return str(self.root / "tokens")

    @functools.cache  # noqa: B019
    def _rows(self, kind, extra, seed):
        rng = random.Random(seed)
        rows = [_row(kind, extra, number, rng) for number in range(3 if seed == 2 else 6)]
        return write_jsonl(self.root / f"{kind}-{extra}-{seed}.jsonl".replace(" ", "_"), rows)


def _row(kind, extra, number, rng):
    """Every row has "peara", which is one token under the adapter `new_tokens`."""
    question = f"peara {sentence(rng, 6)}"
    good = [{"role": "assistant", "content": f"red peara {sentence(rng, 6)}"}]
    bad = [{"role": "assistant", "content": f"blue {sentence(rng, 6)}"}]
    prompt = [{"role": "user", "content": question}]
    more = {}
    if extra == "images":
        more = {"images": [f"{number % 4}.png"] if number != 1 else []}
        parts = [*({"type": "image"} for _ in more["images"]), {"type": "text", "text": question}]
        prompt = [{"role": "user", "content": parts}]
    if extra == "tools" and kind != "prompts":
        more = {"tools": TOOLS}
        call = {"type": "function", "function": {"name": "weigh", "arguments": {"thing": "cat"}}}
        prompt += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "small"}]
    label = ["red", "blue cat"][number % 2]
    if extra and kind == "texts with labels":
        return {"messages": [*prompt, {"role": "assistant", "content": label}]} | more
    rows = {
        "text": {"text": f"{question} {sentence(rng, 12)}"},
        "texts with labels": {"text": question, "label": label},
        "chats": {"messages": prompt + good},
        "preference pairs": {"prompt": prompt, "chosen": good, "rejected": bad},
        "labelled answers": {"prompt": prompt, "completion": bad if number % 2 else good, "label": not number % 2},
        "prompts": {"prompt": prompt},
    }
    return rows[kind] | more
