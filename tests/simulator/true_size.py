"""A run's steps at a real model's size, with no arithmetic: what they launch, move and hold."""

import json
import random
import struct
from collections import Counter
from dataclasses import dataclass, replace

import safetensors
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import truetune
from tests.helpers.tiny import make_tokenizer
from truetune.config import RunConfig
from truetune.distributed import mesh
from truetune.notices import recorded_notices
from truetune.planning.estimate import Estimator
from truetune.planning.memory import on_device
from truetune.planning.traffic import Exchange, exchanges
from truetune.runs.given import read_given
from truetune.runs.setup import open_run
from truetune.training.run import Run

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 1 << 17}
MODELS = {
    "llama-8b": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "llama-70b": _LLAMA
    | {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "gemma-7b": {"model_type": "gemma"},
    "glm-4.7-flash": {"model_type": "glm4_moe_lite"},
    "llama-8b-2-layers": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 2, "num_attention_heads": 32},
    "experts-2-layers": {"model_type": "qwen3_moe", "num_hidden_layers": 2, "head_dim": 128},
}
_COPIES = ("aten::copy_", "aten::_foreach_copy_")


def write_model(folder, name):
    """Write a model whose file of weights is one hole, and so takes no room on the disk."""
    config = AutoConfig.for_model(**MODELS[name], bos_token_id=0, eos_token_id=2, pad_token_id=None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)

    index = {}
    end = 0
    for key, weight in model.state_dict().items():
        if not (key == "lm_head.weight" and config.tie_word_embeddings):
            index[key] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end + 2 * weight.numel()]}
            end += 2 * weight.numel()
    header = json.dumps(index | {"__metadata__": {"format": "pt"}}).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + end)
    return str(folder)


def chats(count, seed=0):
    """Rows of 500 tokens on average, and of 2,048 at most. The first quarter of each is its prompt."""
    rng = random.Random(seed)
    return [tokenized(min(2048, 30 + int(rng.lognormvariate(6.0, 0.6))), rng) for _ in range(count)]


def tokenized(length, rng):
    ids = [5] * 24 + [rng.randrange(10, 380) for _ in range(length - 24)]  # they share a system text
    return {"input_ids": ids, "labels": [-100] * (length // 4) + ids[length // 4 :]}


@dataclass(frozen=True)
class Step:
    """The last of a run's first steps, on rank 0."""

    counts: Counter
    peak: int  # in bytes
    planned: dict[str, int]  # the parts of the plan, for passes as large as this step's largest
    config: RunConfig
    passes: list[int]  # tokens of each
    fast_paths: tuple[str, ...]
    notices: dict[str, str]
    exchanges: list[Exchange]  # as planned, for this step's passes
    start_up: Counter  # the counts up to the first step

    @property
    def operations(self):
        return sum(count for name, count in self.counts.items() if name.startswith("operation "))

    @property
    def copies(self):
        """A cast is a copy too."""
        return sum(self.counts[f"operation {name}"] for name in _COPIES)


def take_steps(settings, steps=2):
    """Start a run as `truetune train` does, with its plan and its start-up check. This runs on the simulator."""
    from tests.simulator import device

    read_no_weights()
    with recorded_notices() as notices, truetune.console.quiet_libraries():
        config, _ = read_given(None, settings)
        world = mesh.join(config)
        setup = on_device(open_run(config, world.data_size), world)
        run = Run(setup, world)
        run.score_starting_model(should_stop=lambda: False)
        start_up = device.counts()
        passes = []
        run.trainer.engine.scorer.register_forward_pre_hook(lambda _, given: passes.append(given[0].tokens))
        for number in range(1, steps + 1):
            step = run.source.step(number)
            passes.clear()
            torch.cuda.reset_peak_memory_stats()
            before = device.counts()
            run.trainer.train_step(step, setup.objective, 1e-4)
    fast_paths = run.trainer.engine.scorer.plan.fast_paths
    estimator = replace(Estimator.on(setup, world), fast_paths=fast_paths)
    return Step(
        counts=device.counts() - before,
        peak=torch.cuda.max_memory_allocated(),
        planned=estimator.parts(run.trainer.config.updated(micro_batch_tokens=max(passes))),
        config=run.trainer.config,
        passes=passes,
        fast_paths=fast_paths,
        notices={notice.code: notice.text for notice in notices},
        exchanges=exchanges(estimator, run.trainer.config, len(passes), sum(passes)),
        start_up=start_up,
    )


class _Unread:
    """Stands for a safetensors file. Its tensors come from the simulated device, which copies nothing that is large."""

    def __init__(self, path, *arguments, **options):
        with open(path, "rb") as file:  # noqa: PTH123
            (length,) = struct.unpack("<Q", file.read(8))
            self._index = json.loads(file.read(length))
        self._metadata = self._index.pop("__metadata__")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def metadata(self):
        return self._metadata

    def keys(self):
        return list(self._index)

    def get_slice(self, key):
        return _UnreadTensor(self._index[key]["shape"])

    def get_tensor(self, key):
        return self.get_slice(key)[...]


@dataclass(frozen=True)
class _UnreadTensor:
    shape: list[int]

    def get_shape(self):
        return self.shape

    def get_dtype(self):
        return "BF16"

    def __getitem__(self, part):
        return torch.empty(self.shape, dtype=torch.bfloat16, device="cuda")[part]


def read_no_weights():
    safetensors.safe_open = _Unread
    transformers.modeling_utils.safe_open = _Unread
