"""Recognise modules by what their code does, for every device, and swap their `forward` in a way that can be undone."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.glm import modeling_glm as glm
from transformers.models.glm4_moe import modeling_glm4_moe as glm4_moe
from transformers.models.gpt2 import modeling_gpt2 as gpt2
from transformers.models.llama import modeling_llama as llama
from transformers.models.phi import modeling_phi as phi
from transformers.models.phi3 import modeling_phi3 as phi3
from transformers.pytorch_utils import Conv1D

from truetune.compat import has_backward_hooks, has_forward_hooks, in_torch, norm_method, own_children
from truetune.kernels.fast_path import Undo

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "NewGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "GELUActivation": "gelu",
}
# Each is x * sigmoid(x * (linear + cubic * x * x)).
_CURVES = {"silu": (1.0, 0.0), "gelu_tanh": (2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)}
_BEFORE_PROJECTIONS = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "ln_1", "ln_2")
# Their attention gives one tensor to q_proj, k_proj and v_proj, in that order.
_SHARING_FAMILIES = "Llama Mistral Mixtral Qwen2 Qwen2Moe Qwen3 Qwen3Moe Gemma Gemma2 Gemma3 Phi Glm Glm4 Glm4Moe"
_SHARING_ATTENTION = {f"{family}Attention" for family in _SHARING_FAMILIES.split()}
_ROTARY = "apply_rotary_pos_emb"
_LORA_CLASSES = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit"}
_FOUR_BIT_CLASS = "bitsandbytes.nn.modules.Linear4bit"
TENSORS = 4  # how many of a projection's fields, from the first, are tensors


class Projection(NamedTuple):
    """`x @ weight.T + bias + scale * (x @ lora_a.T) @ lora_b.T`."""

    weight: Tensor
    bias: Tensor | None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    scale: float = 1.0
    transposed: bool = False  # GPT-2 stores [inputs, outputs]
    quant_state: Any = None  # bitsandbytes' `QuantState`, of a 4-bit weight


class Norm(NamedTuple):
    """What a norm computes, besides its weights."""

    epsilon: float
    centred: bool = False  # a layer norm, which may have a bias
    offset: float = 0.0  # Gemma adds 1 to the weight


class FeedForward(NamedTuple):
    """The names of a block's modules."""

    layers: tuple[str, ...]  # down, gate, and up if there is one
    activation: str
    dropout: str | None = None
    joined: bool = False  # one layer gives both gate and up


class Rotary(NamedTuple):
    """A family's function for rotary embeddings, and how it rotates."""

    own: Callable[..., Any]
    partial: bool  # it leaves a head's values past the angles' width as they are
    interleaved: bool  # it pairs neighbours, and not the two halves


_FEED_FORWARDS = {
    llama.LlamaMLP: FeedForward(("down_proj", "gate_proj", "up_proj"), "act_fn"),
    phi3.Phi3MLP: FeedForward(("down_proj", "gate_up_proj"), "activation_fn", joined=True),
    phi.PhiMLP: FeedForward(("fc2", "fc1"), "activation_fn"),
    gpt2.GPT2MLP: FeedForward(("c_proj", "c_fc"), "act", "dropout"),
}
# By the module that defines it: whether a rotation is partial, and whether it is interleaved.
_ROTARIES = {llama: (False, False), phi3: (True, False), glm: (True, True), glm4_moe: (True, False)}


def flattened(layers: Sequence[Projection]) -> tuple[Any, ...]:
    """Return projections as arguments of an autograd function: all that is no tensor, and then each tensor."""
    rests = [layer[TENSORS:] for layer in layers]
    tensors = [tensor for layer in layers for tensor in layer[:TENSORS]]
    return rests, *tensors


def restored(rests: list[tuple[Any, ...]], tensors: Sequence[Any]) -> list[Projection]:
    """Undo `flattened`."""
    return [Projection(*tensors[at * TENSORS : (at + 1) * TENSORS], *rest) for at, rest in enumerate(rests)]


def _class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def is_linear(module: nn.Module) -> bool:
    """Tell whether `read_projection` knows the module's class."""
    if type(module) in (nn.Linear, Conv1D):
        return True
    return _class_name(module) in _LORA_CLASSES or _class_name(module) == _FOUR_BIT_CLASS


def read_projection(module: Any) -> Projection | None:
    """Return what calling `module` computes just now, or None if that is more than a `Projection` can say."""
    if type(module) in (nn.Linear, Conv1D):
        return Projection(module.weight, module.bias, transposed=type(module) is Conv1D)
    name = _class_name(module)
    if name in _LORA_CLASSES:
        return _read_lora(module)
    if name == _FOUR_BIT_CLASS and _is_plain_four_bit(module.weight):
        return Projection(module.weight.data, module.bias, quant_state=module.weight.quant_state)
    return None


def read_inner(module: nn.Module) -> Projection | None:
    """Return the projection of a module that will not be called, unless something waits for that call."""
    if not can_bypass(module):
        return None
    return read_projection(module)


def _read_lora(module: Any) -> Projection | None:
    base = read_inner(module.base_layer)
    if base is None or base.lora_a is not None or module.merged:
        return None
    active = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or not active:
        return base
    name = active[0]
    if len(active) > 1 or name in module.lora_variant or type(module.lora_dropout[name]) is not nn.Identity:
        return None
    down = read_inner(module.lora_A[name])
    up = read_inner(module.lora_B[name])
    if down is None or up is None or up.bias is not None:
        return None
    scale = module.scaling[name]
    return Projection(base.weight, base.bias, down.weight, up.weight, scale, base.transposed, base.quant_state)


def _is_plain_four_bit(weight: Tensor) -> bool:
    state = getattr(weight, "quant_state", None)
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return False
    return weight.dtype is torch.uint8 and state.shape[1] % state.blocksize == 0


def same_code(first: Callable[..., Any] | None, second: Callable[..., Any]) -> bool:
    """Tell whether two functions have the same bytecode, as those do that transformers copies between families."""
    return first is not None and _bytecode(first) == _bytecode(second)


def _bytecode(function: Callable[..., Any]) -> object:
    function = in_torch(function)
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    constants = [constant for constant in code.co_consts if constant != function.__doc__]
    return code.co_code, code.co_names, constants


def replace_forwards(forwards: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Undo:
    """Give each module its function as `forward`, unless someone has replaced that already."""
    replaced = [(module, forward) for module, forward in forwards if "forward" not in vars(module)]
    for module, forward in replaced:
        module.forward = MethodType(forward, module)

    def undo() -> None:
        for module, _ in replaced:
            vars(module).pop("forward", None)

    return undo


def can_bypass(module: nn.Module) -> bool:
    """Tell whether nothing waits for this module to be called: no hook, and no foreign `forward`."""
    if has_hooks(module):
        return False
    forward = vars(module).get("forward")
    return forward is None or getattr(forward, "__module__", "").startswith(__package__)


def has_hooks(module: nn.Module) -> bool:
    """Return whether the module has a hook on its forward or backward."""
    return has_forward_hooks(module) or has_backward_hooks(module)


def has_cache(arguments: dict[str, Any]) -> bool:
    """Tell whether a layer's keyword arguments hold a key-value cache, under its old name or its new one."""
    return arguments.get("cache") is not None or arguments.get("past_key_values") is not None


def read_feed_forward(module: nn.Module) -> FeedForward | None:
    """Return the names of the module's parts, if it is a feed-forward block of a known kind."""
    for kind, block in _FEED_FORWARDS.items():
        if block.layers[1] in own_children(module) and same_code(type(module).forward, kind.forward):
            return block
    return None


def feed_forwards(model: nn.Module) -> Iterator[tuple[nn.Module, FeedForward]]:
    """Yield each module that is recognised as a feed-forward block, with its parts."""
    for module in model.modules():
        block = read_feed_forward(module)
        if block is not None:
            yield module, block


def activation_kind(activation: nn.Module) -> str | None:
    """Return the kernels' name for an activation, or None if they cannot stand in for it."""
    if not can_bypass(activation):
        return None
    return _ACTIVATIONS.get(type(activation).__name__)


def activation_curve(activation: nn.Module) -> tuple[float, float] | None:
    """Return `linear` and `cubic`, if the activation is `x * sigmoid(x * (linear + cubic * x * x))`."""
    return _CURVES.get(activation_kind(activation) or "")


def attention_inputs(module: nn.Module) -> list[Any]:
    """Return the projections that read the same input, if this is an attention layer that is known to have them."""
    if type(module).__name__ not in _SHARING_ATTENTION:
        return []
    group: list[Any] = [own_children(module).get(name) for name in ("q_proj", "k_proj", "v_proj")]
    return group if all(map(is_linear, group)) else []


def read_norm(module: Any) -> Norm | None:
    """Return what the module computes, if it is a layer norm, or Llama's or Gemma's RMS norm."""
    kind = type(module)
    if kind is nn.LayerNorm:
        if len(module.normalized_shape) == 1 and module.elementwise_affine:
            return Norm(float(module.eps), centred=True)
        return None
    if hasattr(module, "variance_epsilon") and same_code(kind.forward, llama.LlamaRMSNorm.forward):
        return Norm(float(module.variance_epsilon))
    own = gemma.GemmaRMSNorm
    if same_code(norm_method(kind), norm_method(own)) and same_code(kind.forward, own.forward):
        return Norm(float(module.eps), offset=1.0)
    return None


def norms(model: PreTrainedModel) -> Iterator[tuple[nn.Module, Norm, bool]]:
    """Yield each norm, what it computes, and whether matrix products alone read its output."""
    if getattr(model, "use_kernels", False):  # transformers would put its own forward back at each train() or eval()
        model.use_kernels = False
    for parent in model.modules():
        for name, module in parent.named_children():
            norm = read_norm(module)
            if norm is None:
                continue
            mlp = own_children(parent).get("mlp")
            in_ordinary_block = mlp is not None and read_feed_forward(mlp) is not None
            yield module, norm, in_ordinary_block and name in _BEFORE_PROJECTIONS


def is_pre_norm_block(module: nn.Module) -> bool:
    """Tell whether this is Llama's block: `x += self_attn(norm(x))`, then `x += mlp(norm(x))`."""
    parts = (own_children(module).get(name) for name in ("input_layernorm", "post_attention_layernorm"))
    return all(map(read_norm, parts)) and same_code(type(module).forward, llama.LlamaDecoderLayer.forward)


def replace_rotary(model: nn.Module, kernel_for: Callable[[Rotary], Callable[..., Any] | None]) -> Undo:
    """Make each attention layer rotate with the kernel that `kernel_for` gives for its kind of rotation."""
    forwards = {kind: _rebound(kind, kernel_for) for kind in {type(module) for module in model.modules()}}
    pairs = [(module, forwards[type(module)]) for module in model.modules()]
    return replace_forwards((module, forward) for module, forward in pairs if forward is not None)


def _read_rotary(names: dict[str, Any]) -> Rotary | None:
    for family, style in _ROTARIES.items():
        if all(same_code(names.get(name), getattr(family, name)) for name in (_ROTARY, "rotate_half")):
            return Rotary(names[_ROTARY], *style)
    return None


def _rebound(kind: type[nn.Module], kernel_for: Callable[[Rotary], Any]) -> Callable[..., Any] | None:
    """Return the class's own `forward`, seeing a kernel in place of its function. Other models keep the original."""
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, FunctionType) or _ROTARY not in forward.__code__.co_names:
        return None
    names = forward.__globals__
    rotary = _read_rotary(names)
    rotate = kernel_for(rotary) if rotary is not None else None
    if rotate is None:
        return None
    rebound = FunctionType(forward.__code__, names | {_ROTARY: rotate}, None, forward.__defaults__, forward.__closure__)
    rebound.__kwdefaults__ = forward.__kwdefaults__

    def choose(module: nn.Module, *args: object, **kwargs: object) -> Any:
        # The compiler fuses the rotation itself, and would look the copied names up in the class's own module.
        # The decorators that were unwrapped rename the arguments of a key-value cache.
        if torch.compiler.is_compiling() or has_cache(kwargs):
            return kind.forward(module, *args, **kwargs)
        return rebound(module, *args, **kwargs)

    return choose
