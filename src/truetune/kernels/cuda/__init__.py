"""Fast paths for NVIDIA GPUs. docs/gpu.md says when each applies."""

import os
import shutil
from dataclasses import replace
from importlib.util import find_spec
from subprocess import CalledProcessError

import torch

from truetune.errors import first_line
from truetune.kernels.fast_path import FastPath
from truetune.model.execution import ExecutionPlan
from truetune.model.experts.routed import is_experts
from truetune.model.layers.recurrence import has_delta_rule
from truetune.model.scorer import Scorer
from truetune.notices import notice

_TORCH_GROUPS_ON = (9, 10)  # the generations of cards for which torch has a grouped kernel


def fast_paths(scorer: Scorer) -> list[FastPath]:
    """Return the paths that the scorer's card and precision allow, in the order in which they are installed."""
    from truetune.kernels.cuda import adapters, attention, flash_attention, flex

    generation, _ = torch.cuda.get_device_capability(scorer.device)
    half = scorer.dtype != torch.float32
    paths = [attention.fast_path("attention", flash=half and generation >= 8, packed=True)]
    if half:
        paths += flash_attention.fast_paths(generation)
    if half and generation >= 9:  # earlier, cuDNN is no faster than the variable-length kernel
        paths.append(attention.fast_path("dense attention", dense=True))
    reason = why_no_triton()
    if reason is None:
        try:
            if half:
                paths.append(attention.fast_path("tree attention", tree=flex.tree_attention))
            paths += triton_paths(scorer)
            if scorer.dtype == torch.bfloat16 and generation not in _TORCH_GROUPS_ON:
                paths += expert_paths(scorer)
        except Exception as error:  # a release of Triton that the kernels are not written for
            reason = first_line(error)
    if reason is not None:
        notice("no_triton", f"The Triton kernels are off, so training is slower and takes more memory: {reason}.")
    elif half:
        paths += delta_rule_paths(scorer)
    return [*paths, FastPath("adapters", adapters.install)]


def why_no_triton() -> str | None:
    """Say why Triton can build no kernel on this machine, with the remedy. It launches each through C code."""
    if find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    try:
        import triton

        if triton.knobs.runtime.interpret:
            return None
        if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
            return "Triton needs a C compiler (install gcc, or name one in CC)"
        triton.runtime.driver.active.get_current_target()  # builds its first module
    except CalledProcessError:
        return "Triton's C code does not compile (it needs Python's headers, as in python3-dev, and libcuda.so)"
    except Exception as error:
        return first_line(error)
    return None


def delta_rule_paths(scorer: Scorer) -> list[FastPath]:
    """Return the path for a hybrid model's recurrent layers, if it has such layers and fla-core is installed."""

    def with_kernel(plan: ExecutionPlan) -> ExecutionPlan:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        return replace(plan, delta_rule_kernel=chunk_gated_delta_rule)

    if not has_delta_rule(scorer.base):
        return []
    if find_spec("fla") is None:
        notice("no_fla", "The model's recurrent layers are much slower without their kernel (pip install fla-core).")
        return []
    return [FastPath("the delta rule", plan=with_kernel)]


def expert_paths(scorer: Scorer) -> list[FastPath]:
    """Return the path for stacked experts, if the model has any."""
    from truetune.kernels.cuda import experts

    if any(map(is_experts, scorer.modules())):
        return [FastPath("grouped experts", experts.install)]
    return []


def triton_paths(scorer: Scorer) -> list[FastPath]:
    """Return the paths that run our own Triton kernels."""
    from truetune.kernels.cuda import feed_forward, head, linear, norms, rotary

    paths = [
        FastPath.kernel("the head", head_kernel=head.fused_head),
        FastPath("rotary embeddings", lambda scorer: rotary.install(scorer.model)),
    ]
    # These keep weights for the backward pass. FSDP2 gathers them again in place; ZeRO 3 does not.
    if not any(hasattr(weight, "ds_id") for weight in scorer.parameters()):
        paths += [
            FastPath("linear layers", linear.install),
            FastPath("feed-forward blocks", feed_forward.install),
            FastPath("norms", lambda scorer: norms.install(scorer.base)),
        ]
    return paths
