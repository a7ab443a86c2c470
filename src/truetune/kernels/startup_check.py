"""The start-up check: every shortcut is compared with the model's own forward, on the real weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from truetune import console
from truetune.core.batch import Batch, Packing, build_batch
from truetune.errors import InputError, TruetuneError, first_line
from truetune.kernels import token_rows
from truetune.kernels.fast_path import FastPath, forget_failures
from truetune.kernels.image_check import ImageCheck
from truetune.kernels.probe import Agree, Check, local
from truetune.kernels.selection import KernelConfig, fast_paths_for
from truetune.model.capabilities import has_experts, rope_switch_length, why_not_packed
from truetune.model.execution import ExecutionPlan
from truetune.model.layers.balance import Balance
from truetune.model.layers.heads import LogitTransform
from truetune.model.scorer import Scorer

_PACKING: dict[str, Any] = {"cuda": {"multiple": 64, "most_copies": 3}, "mps": {"most_copies": 3}}


def configure(scorer: Scorer, config: KernelConfig, agree: Agree = lambda fault: fault) -> ExecutionPlan:
    """Give the scorer the fastest layout, head and kernels that match the model's own results."""
    scorer.eval()
    forget_failures()
    with _adapters_in_use(scorer, config.trains):
        check = _check_own_forward(scorer, config, agree)
        images = ImageCheck(check, config.model)
        alone = build_batch(check.trees[:1], scorer.packing).to(scorer.device)
        scorer.replan(transform=LogitTransform() if scorer.classifies else _find_transform(scorer, alone))
        balance = _find_balance(scorer, config, alone) if config.trains else None
        switch = rope_switch_length(scorer.base.config)
        if switch is not None and switch < config.max_length:
            scorer.replan(packing=replace(scorer.packing, minimal=False, alone_above=switch))
            console.notice(f"Examples above {switch:,} tokens run alone, since they change the model's positions.")
        if balance is not None:
            scorer.replan(packing=replace(scorer.packing, minimal=False))
        reason = why_not_packed(scorer.base) if config.packing else "packing is off"
        paths = (token_rows.fast_paths(scorer) if config.fast_paths else []) + fast_paths_for(scorer, config)
        padded = scorer.packing
        if reason is None:
            scorer.replan(packing=replace(padded, packed=True, **_PACKING.get(scorer.device.type, {})))
        if check.keep(paths) is not None:
            check.allow_for_noise()
            if check.keep(paths) is not None:
                reason = _keep_what_matches(check, padded, paths) or reason
        reason = images.settle(padded) or reason
        if not scorer.packing.packed and check.feels_padding():
            raise InputError(f"{config.model} cannot be trained: its predictions change with a batch's padding.")
    scorer.replan(balance=balance)
    if reason is not None:
        console.notice(f"Batches are padded, which is slower: {reason}.")
    if scorer.plan.transform is None:
        console.notice("Logits are computed at every position, which takes more memory: the model's head is unusual.")
    return scorer.plan


def _check_own_forward(scorer: Scorer, config: KernelConfig, agree: Agree) -> Check:
    refused = f"{config.model} cannot be trained"
    try:
        check = Check(scorer, agree, config.trains, all_weights=config.compile)
    except (TruetuneError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # the model's code, or a remote model's
        raise InputError(
            f"{refused}: on text alone it fails with {type(error).__name__}: {first_line(error)}"
        ) from None
    if not check.expected.log_probs.isfinite().all():
        way_out = "Its weights are broken." if scorer.dtype == torch.float32 else "Try --precision fp32."
        raise InputError(f"{refused}: its predictions are not finite. {way_out}")
    if check.sees_ahead():
        raise InputError(f"{refused}: it is not causal. Its predictions change with the tokens that come later.")
    return check


def _keep_what_matches(check: Check, padded: Packing, paths: list[FastPath]) -> str | None:
    """Something differs: find out what, a part at a time. Returns the packed layout's fault, if it has one."""
    scorer = check.scorer
    layout, transform = scorer.packing, scorer.plan.transform
    scorer.replan(packing=padded, transform=None)
    if check.fault() is not None:
        scorer.replan(padded_attention="eager")
    scorer.replan(transform=transform)
    if check.fault() is not None:
        scorer.replan(transform=None)
    scorer.replan(packing=layout)
    if (reason := check.fault() if layout.packed else None) is not None:
        scorer.replan(packing=padded)
    if paths and (reason is None or check.keep(paths) is not None):
        for path in paths:
            if (fault := check.keep([path])) is not None:
                console.notice(
                    f"The fast path for {path.name} is off, and its slower reference implementation is used: {fault}."
                )
    return reason


@contextmanager
def _adapters_in_use(scorer: Scorer, wanted: bool) -> Iterator[None]:
    """A new adapter adds zero, which would hide a fault in its arithmetic. Give it small values for a while."""
    named = scorer.named_parameters() if wanted else ()
    ups = (parameter for name, parameter in named if ".lora_B." in name)
    idle = [parameter for parameter in ups if local(parameter).numel() and not local(parameter).any()]  # ZeRO 3: empty
    generator = torch.Generator().manual_seed(0)
    for values in map(local, idle):
        values.copy_(torch.randn(values.shape, generator=generator) * 0.02 / values.shape[1] ** 0.5)
    try:
        yield
    finally:
        for values in map(local, idle):  # FSDP2 may have moved them since
            values.zero_()


def _find_transform(scorer: Scorer, batch: Batch) -> LogitTransform | None:
    """Put known values in place of the head's output, and see what the model makes of them."""
    probe = torch.tensor([[[2.0**-10, 2.0**20, -40.0, -3.0, 1.0, 12.0, 70.0]]], device=scorer.device)
    try:
        with torch.no_grad(), scorer.head_replaced(lambda _, hidden: hidden, lambda _: probe.clone()):
            seen = scorer(batch, raw=True).logits.float()
        small, large = seen[0, 0, :2].tolist()
    except Exception:  # a head that cannot be stood in for
        return None
    scale = small * 2**10
    transform = LogitTransform(1.0 if abs(scale - 1) < 1e-6 else scale, large if large < scale * 2**19 else None)
    return transform if seen.shape == probe.shape and torch.allclose(transform(probe), seen, rtol=1e-4) else None


def _find_balance(scorer: Scorer, config: KernelConfig, batch: Batch) -> Balance | None:
    """The model's own balance loss, if it has one and ours equals it on one sequence."""
    asked = config.router_aux_loss_coef
    if asked == 0 or (asked is None and not has_experts(scorer.base)):
        return None
    with torch.no_grad():
        output = scorer(batch, raw=True, routing=has_experts(scorer.base))
    if not torch.is_tensor(own := getattr(output, "aux_loss", None)):
        if asked:
            raise InputError(f"router_aux_loss_coef has no effect: {config.model} has no balance loss. Leave it out.")
        console.notice("No balance loss is added: transformers defines none for this model's experts.")
        return None
    coefficient = asked or _setting(scorer.base, "router_aux_loss_coef", "aux_loss_coef")
    if not coefficient:
        return None
    try:
        with scorer.autocast():
            balance = Balance(1.0, _setting(scorer.base, "num_experts_per_tok"))
            same = torch.allclose(balance(output.router_logits, batch)[0], own.float(), rtol=5e-3)
    except (RuntimeError, TypeError):  # routers of another shape
        same = False
    if not same:
        raise InputError(
            f"The balance loss of {config.model} is of a kind that cannot be taken an example at a time. "
            "Train without it: --router_aux_loss_coef 0."
        )
    console.notice(f"The loss includes the experts' balance loss, times {coefficient:g} (router_aux_loss_coef).")
    return replace(balance, coefficient=coefficient)


def _setting(model: Any, *names: str) -> Any:
    owners = model, model.config.get_text_config(decoder=True)
    return next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), None)
