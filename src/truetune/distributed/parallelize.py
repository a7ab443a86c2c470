"""Divides a model among the ranks: by stage, then by tensor or expert rank, then by data rank."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from truetune.config import RunConfig
from truetune.distributed.expert_parallel import ExpertParallel
from truetune.distributed.mesh import Mesh
from truetune.distributed.pipeline_parallel import Link, keep_stage, layers_of
from truetune.distributed.sharded_loading import ShardedLoader, empty_copy
from truetune.distributed.shards import ShardedParameter, ShardSpec
from truetune.distributed.tensor_parallel import TensorParallel
from truetune.model.capabilities import output_layer, tower_modules
from truetune.model.layers.blocks import in_block, parameter_places
from truetune.model.loading import skeleton
from truetune.model.quantization import is_quantized
from truetune.model.scorer import Scorer
from truetune.model.spec import ModelSpec
from truetune.model.wrappers import without_peft

_QUANTIZATION = ("quant_state", "SCB")  # what bitsandbytes keeps on a weight


class Parallelizer:
    """Puts one model into a mesh's layout."""

    def __init__(self, model_spec: ModelSpec, config: RunConfig, mesh: Mesh) -> None:
        self.model_spec = model_spec
        self.mesh = mesh
        self.tensor = TensorParallel(model_spec.text_config, mesh.tensor)
        self.experts: ExpertParallel | None = None
        if mesh.config.expert_parallel_size > 1:
            self.experts = ExpertParallel(skeleton(model_spec), mesh.expert)
        if mesh.config.fsdp_cpu_offload:
            self.home = torch.device("cpu")
        else:
            self.home = mesh.device
        self.loader = ShardedLoader(model_spec, config, mesh, self.home)
        # Ranks encode different numbers of images, so a vision tower can take part in no collective.
        self._towers: list[str] = []
        if model_spec.images:
            self._towers = [f".{name}." for name in tower_modules(skeleton(model_spec))]
        self._has_dora = config.adapter.use_dora or bool(model_spec.adapter_config.get("use_dora"))
        self.link: Link | None = None
        self.whole: PreTrainedModel  # an empty copy of the model as it was loaded
        self._names: dict[nn.Parameter, str] = {}
        self._on_stages: dict[str, ProcessGroup | None] = {}  # the stages that hold a parameter, if several do
        self._shards: dict[nn.Parameter, Tensor] = {}
        self._kept: list[tuple[str, ShardSpec, tuple[nn.Module, str]]] = []

    def load(self, vocab_size: int, marker_token_ids: Sequence[int]) -> PreTrainedModel:
        """Return the whole model's modules. Only `keep_own` knows where its weights are."""
        return self.loader.load(self._spec, vocab_size, marker_token_ids)

    def keep_own(self, model: PreTrainedModel) -> None:
        """Leave in the model only this rank's part of each weight."""
        self.whole = empty_copy(model)
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        if self.mesh.stage.size > 1:
            self._keep_stage(without_peft(model))
        places = parameter_places(model)
        for parameter, name in self._names.items():  # in the same order on every rank
            if parameter in places:
                self._keep_part(name, parameter, places[parameter])
        self._names.clear()
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.mesh.device))

    def connect(self, scorer: Scorer) -> list[ShardedParameter]:
        """Add the collectives."""
        if self.mesh.tensor.size > 1:
            self.tensor.connect(scorer.model, scorer.dropout)
        if self.link is not None:
            scorer.register_forward_hook(self.link.as_output)
        if self.mesh.config.fsdp:
            from truetune.distributed.fsdp import shard

            experts = self.experts.connect(scorer.model) if self.experts else []
            shard(scorer, self.mesh, self._shards, experts)
            self._shards.clear()
        return [self._describe(name, getattr(*place), spec) for name, spec, place in self._kept]

    def _is_sharded(self, name: str, shape: Sequence[int]) -> bool:
        """Norms and biases are small, and stay whole and in fp32."""
        in_tower = any(tower in f".{name}" for tower in self._towers)
        return self.mesh.config.fsdp and len(shape) > 1 and not name.endswith("A_log") and not in_tower

    def _divider(self, name: str) -> TensorParallel | ExpertParallel:
        """Return what divides a parameter before FSDP2 shards it."""
        if self.experts and self.experts.divides(name):
            return self.experts
        return self.tensor

    def _spec(self, name: str, shape: torch.Size) -> ShardSpec | None:
        """Return this rank's part of a parameter, or None if it is another stage's."""
        stage = self.mesh.stage
        if stage.size > 1:
            block = in_block(name)
            if block and block.number not in layers_of(stage, self.model_spec.text_config.num_hidden_layers):
                return None
        divider = self._divider(name)
        spec = divider.spec(name, shape)
        if not self._is_sharded(name, shape):
            return spec
        if divider is self.tensor:
            sharding = self.mesh.sharding
        else:
            sharding = self.mesh.expert_sharding
        return spec.rows(sharding.shard.rank, sharding.shard.size)

    def _keep_stage(self, base: PreTrainedModel) -> None:
        first = set(base.get_input_embeddings().parameters())
        last = set(output_layer(base).parameters())
        for parameter, name in self._names.items():
            if parameter in first and parameter in last:
                self._on_stages[name] = self.mesh.ends.group
            elif parameter not in first and parameter not in last and in_block(name) is None:
                self._on_stages[name] = self.mesh.stage.group  # a final norm, say: small, and not worth placing
        self.link = keep_stage(base, self.mesh.stage)

    def _keep_part(self, name: str, parameter: nn.Parameter, places: list[tuple[nn.Module, str]]) -> None:
        if self.tensor.adds_once(name) and self.mesh.tensor.rank > 0:
            for module, attribute in places:
                delattr(module, attribute)
                module.register_buffer(attribute, torch.zeros_like(parameter.data), persistent=False)
            return
        spec = self._spec(name, parameter.shape)
        assert spec is not None
        if self._is_sharded(name, parameter.shape):
            part = self.loader.part(name, parameter, spec, self.home)
            gathered_shape = self._divider(name).spec(name, parameter.shape).local_shape
            kept = nn.Parameter(part.new_empty(gathered_shape, device="meta"), parameter.requires_grad)
            self._shards[kept] = part
        else:
            part = self.loader.part(name, parameter, spec, self.mesh.device)
            kept = nn.Parameter(part, parameter.requires_grad)
        for module, attribute in places:
            setattr(module, attribute, kept)
            _keep_quantization(module, attribute, parameter, self.mesh.device)
            if self._has_dora and is_quantized(parameter):
                _keep_class(module, attribute, parameter)
        self._kept.append((name, spec, places[0]))

    def _describe(self, name: str, parameter: nn.Parameter, spec: ShardSpec) -> ShardedParameter:
        """Say how a parameter is divided, and which ranks' gradients add up to its own."""
        mesh = self.mesh
        groups = []
        replicas = 1
        own = self._divider(name).spec(name, torch.Size(spec.shape))
        undivided = own == ShardSpec.whole(spec.shape)
        if mesh.tensor.size > 1 and undivided and not self.tensor.adds_once(name):
            groups.append(mesh.tensor.group)
            # Equal gradients are averaged too: a GPU's sums differ in their last bits, and the copies would drift.
            if not self.tensor.has_partial_gradient(name):
                replicas = mesh.tensor.size
        if mesh.data.size > 1 and not self._is_sharded(name, spec.shape):
            groups.append(mesh.data.group)
        if name in self._on_stages:
            groups.append(self._on_stages[name])
        divided = None if undivided else (own, self._divider(name).axis.group)
        return ShardedParameter(name, parameter, spec, tuple(groups), replicas, divided)


def _keep_quantization(module: nn.Module, attribute: str, original: nn.Parameter, device: torch.device) -> None:
    """The codes are sharded. Their scales, a thirtieth of the size, stay whole, and join them for each pass."""
    scales = {}
    for name in _QUANTIZATION:
        value = getattr(original, name, None)
        if value is not None:
            moved = value.to(device)  # a quant_state moves in place, and returns nothing
            scales[name] = value if moved is None else moved
    if scales:
        module.register_forward_pre_hook(lambda module, _: vars(getattr(module, attribute)).update(scales))


def _keep_class(module: nn.Module, attribute: str, original: nn.Parameter) -> None:
    """FSDP2 gathers codes into a plain parameter, and peft's DoRA expands only those of bitsandbytes' classes."""
    kind = type(original)
    fields = dict(vars(original))

    def restore(module: nn.Module, _inputs: object) -> None:
        gathered = getattr(module, attribute)
        vars(gathered).update(fields | vars(gathered))
        gathered.__class__ = kind

    module.register_forward_pre_hook(restore)
