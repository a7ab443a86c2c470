"""Recognise modules by what their code does, for every device, and swap their `forward` in a way that can be undone."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb, rotate_half
from transformers.pytorch_utils import Conv1D

from truetune.kernels.fast_path import Undo

# Each is x * sigmoid(x * (linear + cubic * x * x)).
_SILU = (1.0, 0.0)
_TANH_GELU = (2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)
_ACTIVATIONS = {"SiLU": _SILU, "SiLUActivation": _SILU, "NewGELUActivation": _TANH_GELU, "GELUTanh": _TANH_GELU}
_BEFORE_PROJECTIONS = ("input_layernorm", "post_attention_layernorm", "ln_1", "ln_2")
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
        function = inspect.unwrap(function.forward if isinstance(function, nn.Module) else function)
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
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    forward = vars(module).get("forward")
    return forward is None or getattr(forward, "__module__", "").startswith(__package__)


def is_feed_forward(module: nn.Module) -> bool:
    return type(module) is GPT2MLP or is_gated(module)


def is_gated(module: nn.Module) -> bool:
    return hasattr(module, "gate_proj") and same_code(type(module).forward, LlamaMLP.forward)


def activation_curve(activation: nn.Module) -> tuple[float, float] | None:
    return _ACTIVATIONS.get(type(activation).__name__) if can_bypass(activation) else None


def norms(model: Any) -> Iterator[tuple[nn.Module, bool]]:
    """Each norm, and whether matrix products alone read its output."""
    if getattr(model, "use_kernels", False):  # transformers would put its own forward back at each train() or eval()
        model.use_kernels = False
    for parent in model.modules():
        for name, module in parent.named_children():
            if _is_norm(module):
                yield module, name in _BEFORE_PROJECTIONS and hasattr(parent, "mlp") and is_feed_forward(parent.mlp)


def _is_norm(module: nn.Module) -> bool:
    if type(module) is nn.LayerNorm:
        return len(module.normalized_shape) == 1 and module.elementwise_affine
    return hasattr(module, "variance_epsilon") and same_code(type(module).forward, LlamaRMSNorm.forward)


def replace_rotary(model: nn.Module, rotate: Callable[..., Any]) -> Undo:
    forwards = ((module, _rebound(type(module), rotate)) for module in model.modules())
    return replace_forwards((module, forward) for module, forward in forwards if forward)


def _rebound(kind: type[nn.Module], rotate: Callable[..., Any]) -> Callable[..., Any] | None:
    """The class's own `forward`, seeing `rotate` in place of Llama's function. Other models keep the original."""
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, FunctionType) or _ROTARY not in forward.__code__.co_names:
        return None
    names = forward.__globals__
    if not (same_code(names.get(_ROTARY), apply_rotary_pos_emb) and same_code(names.get("rotate_half"), rotate_half)):
        return None
    rebound = FunctionType(forward.__code__, names | {_ROTARY: rotate}, None, forward.__defaults__, forward.__closure__)
    rebound.__kwdefaults__ = forward.__kwdefaults__

    def choose(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # The decorators that were unwrapped rename the arguments of a key-value cache.
        cached = kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None
        return (kind.forward if cached else rebound)(module, *args, **kwargs)

    return choose
