"""Recognise modules by what their code does, for every device, and swap their `forward` in a way that can be undone."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.glm import modeling_glm as glm
from transformers.models.glm4_moe import modeling_glm4_moe as glm4_moe
from transformers.models.gpt2 import modeling_gpt2 as gpt2
from transformers.models.llama import modeling_llama as llama
from transformers.models.phi import modeling_phi as phi
from transformers.models.phi3 import modeling_phi3 as phi3
from transformers.pytorch_utils import Conv1D

from truetune.compat import in_torch
from truetune.kernels.fast_path import Undo

_ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("NewGELUActivation", "GELUTanh"), "gelu_tanh"),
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
    quant_state: Any = None


class Norm(NamedTuple):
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
    own: Callable[..., Any]
    partial: bool  # it leaves a head's values past the angles' width as they are
    interleaved: bool  # it pairs neighbours, and not the two halves


_FEED_FORWARDS = {
    llama.LlamaMLP: FeedForward(("down_proj", "gate_proj", "up_proj"), "act_fn"),
    phi3.Phi3MLP: FeedForward(("down_proj", "gate_up_proj"), "activation_fn", joined=True),
    phi.PhiMLP: FeedForward(("fc2", "fc1"), "activation_fn"),
    gpt2.GPT2MLP: FeedForward(("c_proj", "c_fc"), "act", "dropout"),
}
_ROTARIES = {llama: (False, False), phi3: (True, False), glm: (True, True), glm4_moe: (True, False)}


def flattened(layers: Sequence[Projection]) -> tuple[Any, ...]:
    """As arguments of an autograd function: all that is no tensor, and then each tensor."""
    return [layer[TENSORS:] for layer in layers], *(tensor for layer in layers for tensor in layer[:TENSORS])


def restored(rests: list[tuple[Any, ...]], tensors: Any) -> list[Projection]:
    return [Projection(*tensors[at * TENSORS : (at + 1) * TENSORS], *rest) for at, rest in enumerate(rests)]


def _class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def is_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D) or _class_name(module) in {*_LORA_CLASSES, _FOUR_BIT_CLASS}


def read_projection(module: Any) -> Projection | None:
    """What calling `module` computes just now, or None if that is more than a `Projection` can say."""
    if type(module) in (nn.Linear, Conv1D):
        return Projection(module.weight, module.bias, transposed=type(module) is Conv1D)
    if _class_name(module) in _LORA_CLASSES:
        return _read_lora(module)
    if _class_name(module) == _FOUR_BIT_CLASS and _is_plain_four_bit(module.weight):
        return Projection(module.weight.data, module.bias, quant_state=module.weight.quant_state)
    return None


def read_inner(module: nn.Module) -> Projection | None:
    """Likewise, for a module that will not be called."""
    return read_projection(module) if can_bypass(module) else None


def _read_lora(module: Any) -> Projection | None:
    base = read_inner(module.base_layer)
    if base is None or base.lora_a is not None or module.merged:
        return None
    active = [] if module.disable_adapters else [name for name in module.active_adapters if name in module.lora_A]
    if not active:
        return base
    name = active[0]
    if len(active) > 1 or name in module.lora_variant or type(module.lora_dropout[name]) is not nn.Identity:
        return None
    a, b = read_inner(module.lora_A[name]), read_inner(module.lora_B[name])
    if a is None or b is None or b.bias is not None:
        return None
    return Projection(base.weight, base.bias, a.weight, b.weight, module.scaling[name], *base[-2:])


def _is_plain_four_bit(weight: Any) -> bool:
    state = getattr(weight, "quant_state", None)
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return False
    return weight.dtype is torch.uint8 and state.shape[1] % state.blocksize == 0


def same_code(first: Callable[..., Any] | None, second: Callable[..., Any]) -> bool:
    """transformers copies functions between families under new names. Their bytecode tells the true copies."""

    def essence(function: Any) -> object:
        function = in_torch(function)
        code = getattr(function, "__code__", None)
        return code and (code.co_code, code.co_names, [x for x in code.co_consts if x != function.__doc__])

    return first is not None and essence(first) == essence(second)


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
    """Whether nothing waits for this module to be called: no hook, and no foreign `forward`."""
    forward = vars(module).get("forward")
    return not has_hooks(module) and (forward is None or getattr(forward, "__module__", "").startswith(__package__))


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_cache(arguments: dict[str, Any]) -> bool:
    return arguments.get("cache") is not None or arguments.get("past_key_values") is not None


def read_feed_forward(module: nn.Module) -> FeedForward | None:
    for kind, block in _FEED_FORWARDS.items():
        if block.layers[1] in module._modules and same_code(type(module).forward, kind.forward):
            return block
    return None


def feed_forwards(model: nn.Module) -> Iterator[tuple[nn.Module, FeedForward]]:
    return ((module, block) for module in model.modules() if (block := read_feed_forward(module)))


def activation_kind(activation: nn.Module) -> str | None:
    return _ACTIVATIONS.get(type(activation).__name__) if can_bypass(activation) else None


def activation_curve(activation: nn.Module) -> tuple[float, float] | None:
    return _CURVES.get(activation_kind(activation) or "")


def attention_inputs(module: nn.Module) -> list[Any]:
    """The projections that read the same input, if this is an attention layer that is known to have them."""
    group: list[Any] = [module._modules.get(name) for name in ("q_proj", "k_proj", "v_proj")]
    return group if type(module).__name__ in _SHARING_ATTENTION and all(map(is_linear, group)) else []


def read_norm(module: Any) -> Norm | None:
    kind = type(module)
    if kind is nn.LayerNorm:
        plain = len(module.normalized_shape) == 1 and module.elementwise_affine
        return Norm(float(module.eps), centred=True) if plain else None
    if hasattr(module, "variance_epsilon") and same_code(kind.forward, llama.LlamaRMSNorm.forward):
        return Norm(float(module.variance_epsilon))
    own = gemma.GemmaRMSNorm
    if same_code(getattr(kind, "_norm", None), own._norm) and same_code(kind.forward, own.forward):
        return Norm(float(module.eps), offset=1.0)
    return None


def norms(model: Any) -> Iterator[tuple[nn.Module, Norm, bool]]:
    """Each norm, and whether matrix products alone read its output."""
    if getattr(model, "use_kernels", False):  # transformers would put its own forward back at each train() or eval()
        model.use_kernels = False
    for parent in model.modules():
        for name, module in parent.named_children():
            if norm := read_norm(module):
                ordinary = "mlp" in parent._modules and read_feed_forward(parent.mlp) is not None
                yield module, norm, name in _BEFORE_PROJECTIONS and ordinary


def is_pre_norm_block(module: nn.Module) -> bool:
    """Llama's block: `x += self_attn(input_layernorm(x))`, then `x += mlp(post_attention_layernorm(x))`."""
    parts = (module._modules.get(name) for name in ("input_layernorm", "post_attention_layernorm"))
    return all(map(read_norm, parts)) and same_code(type(module).forward, llama.LlamaDecoderLayer.forward)


def replace_rotary(model: nn.Module, kernel_for: Callable[[Rotary], Callable[..., Any] | None]) -> Undo:
    forwards = ((module, _rebound(type(module), kernel_for)) for module in model.modules())
    return replace_forwards((module, forward) for module, forward in forwards if forward)


def _read_rotary(names: dict[str, Any]) -> Rotary | None:
    for family, style in _ROTARIES.items():
        if all(same_code(names.get(name), getattr(family, name)) for name in (_ROTARY, "rotate_half")):
            return Rotary(names[_ROTARY], *style)
    return None


def _rebound(kind: type[nn.Module], kernel_for: Callable[[Rotary], Any]) -> Callable[..., Any] | None:
    """The class's own `forward`, seeing a kernel in place of its function. Other models keep the original."""
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, FunctionType) or _ROTARY not in forward.__code__.co_names:
        return None
    names = forward.__globals__
    if (rotary := _read_rotary(names)) is None or (rotate := kernel_for(rotary)) is None:
        return None
    rebound = FunctionType(forward.__code__, names | {_ROTARY: rotate}, None, forward.__defaults__, forward.__closure__)
    rebound.__kwdefaults__ = forward.__kwdefaults__

    def choose(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses the rotation itself, and would look the copied names up in the class's own module.
        # The decorators that were unwrapped rename the arguments of a key-value cache.
        if torch.compiler.is_compiling() or has_cache(kwargs):
            return kind.forward(module, *args, **kwargs)
        return rebound(module, *args, **kwargs)

    return choose
