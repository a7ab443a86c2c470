"""Initial weights that depend on the seed and the parameter's name alone.

So a process that holds one shard or one stage makes the same values as a process that holds the whole model, and
never needs more than one tensor in memory.
"""

import copy
import hashlib
import math

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from truetune.compat import initialise_module, mark_initialised
from truetune.notices import notice

# The layers whose output is added to the residual stream.
_RESIDUAL_OUTPUTS = {
    *("o_proj", "out_proj", "c_proj", "dense", "wo"),
    *("down_proj", "dense_4h_to_h", "fc2", "fc_out", "w2", "output_linear"),
}


class InitialValues:
    """`values(name)` is a new fp32 CPU tensor for the parameter or buffer of that name in the plain model."""

    def __init__(self, config: PretrainedConfig, seed: int, trust_remote_code: bool = False) -> None:
        self._seed = seed
        self._config = config.get_text_config()
        with torch.device("meta"):
            self._skeleton = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code
            )
        tensors = [*self._skeleton.named_parameters(remove_duplicate=False), *self._skeleton.named_buffers()]
        first_names: dict[int, str] = {}
        self._names = {name: first_names.setdefault(id(tensor), name) for name, tensor in tensors}  # tied ones agree
        for _, tensor in tensors:
            mark_initialised(tensor)  # the family's code skips these

    def __call__(self, name: str) -> Tensor:
        name = self._names.get(name, name)
        value = self._family_value(name)
        if value.is_floating_point() and value.isnan().any():
            return self._plain_value(name, value)
        return self._scaled_for_depth(name, value)

    def _family_value(self, name: str) -> Tensor:
        """Run the family's own initialisation with this one tensor made real. What it leaves alone stays NaN."""
        *path, leaf = name.split(".")
        ancestors = [self._skeleton.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
        owner = ancestors[-1]
        placeholder = getattr(owner, leaf)
        value = torch.full_like(placeholder, math.nan if placeholder.is_floating_point() else 0, device="cpu")
        setattr(owner, leaf, nn.Parameter(value, False) if isinstance(placeholder, nn.Parameter) else value)
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
                torch.default_generator.manual_seed(self._seed_of(name))
                for depth in reversed(range(len(ancestors))):  # a block may overrule its layers
                    family = next(each for each in ancestors[depth::-1] if isinstance(each, PreTrainedModel))
                    initialise_module(family, ancestors[depth])
            result: Tensor = getattr(owner, leaf).detach()
            return result
        finally:
            setattr(owner, leaf, placeholder)

    def _plain_value(self, name: str, value: Tensor) -> Tensor:
        notice(
            "plain_start",
            f"The model's code does not initialise {name.rpartition('.')[2]} tensors, so they get a plain start.",
        )
        if value.ndim > 1:
            return value.normal_(0, self._spread, generator=torch.Generator().manual_seed(self._seed_of(name)))
        return value.fill_(0.0 if name.endswith("bias") else 1.0)

    def _scaled_for_depth(self, name: str, value: Tensor) -> Tensor:
        """GPT-2's rule: the residual stream adds up 2 x layers terms, so each one's variance is divided by that."""
        if value.ndim < 2 or name.removesuffix(".weight").rpartition(".")[2] not in _RESIDUAL_OUTPUTS:
            return value
        has_own_rule = not 0.8 < float(value.std()) / self._spread < 1.25
        if has_own_rule:
            return value
        return value.div_(math.sqrt(2 * self._config.num_hidden_layers))

    @property
    def _spread(self) -> float:
        return float(getattr(self._config, "initializer_range", None) or getattr(self._config, "init_std", 0.02))

    def _seed_of(self, name: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self._seed}:{name}".encode()).digest()[:7], "little")
