"""How much memory a named GPU has, and about how fast a device is."""

import re
from typing import NamedTuple

import torch

from truetune.errors import InputError

GIB = 2**30
# Usable memory in GiB, a little under each card's nominal size.
GPUS = {
    "t4": 14.5,
    "v100": 15.7,
    "v100-32gb": 31.7,
    "l4": 22.0,
    "a10g": 22.0,
    "rtx3090": 23.6,
    "rtx4090": 23.6,
    "rtx5090": 31.3,
    "a100-40gb": 39.4,
    "l40s": 44.4,
    "a6000": 47.4,
    "a100": 79.1,
    "h100": 79.1,
    "h200": 139.7,
    "b200": 178.3,
}
_WITHOUT_BF16 = ("t4", "v100")
_HOPPER_OR_BLACKWELL = ("h100", "h200", "b200")


class Speed(NamedTuple):
    """What a class of device does in a second. These are round figures."""

    arithmetic: float  # operations of matrix products
    memory: float  # bytes
    link: float  # bytes, to or from its peers in a machine
    network: float  # bytes, to or from another machine


FASTEST_GPUS = Speed(600e12, 2.5e12, 300e9, 25e9)
OTHER_GPUS = Speed(180e12, 1.2e12, 60e9, 3e9)
_OTHER_DEVICES = Speed(1e12, 50e9, 5e9, 1e9)
HOST_LINK = 20e9  # bytes a second, between a GPU and pinned memory
GPUS_A_MACHINE = 8  # in a plan for named GPUs


def speed_of(device: torch.device) -> Speed:
    if device.type != "cuda":
        return _OTHER_DEVICES
    generation, _ = torch.cuda.get_device_capability(device)
    return FASTEST_GPUS if generation in (9, 10) else OTHER_GPUS


def gpu_speed(name: str) -> Speed:
    if _plain_name(name).startswith(_HOPPER_OR_BLACKWELL):
        return FASTEST_GPUS
    return OTHER_GPUS


def gibibytes(size: float) -> str:
    return f"{size / GIB:,.2f} GiB"


def gpu_bytes(name: str) -> int:
    """Return the memory of a card by its name, or any size such as `24gb`."""
    plain = _plain_name(name)
    for card, size in GPUS.items():
        spelled = card.replace("-", "")
        if plain in (spelled, spelled.removeprefix("rtx")) or (plain == f"{card}80gb" and size > 70):
            return int(size * GIB)
    given = re.fullmatch(r"(\d+(?:\.\d+)?)gi?b?", plain)
    if given is None:
        raise InputError(
            f"gpu: {name!r} is not known. Give a size such as 24gb, or one of {', '.join(GPUS)}.", settings=["gpu"]
        )
    return int(float(given[1]) * GIB)


def gpu_has_bf16(name: str) -> bool:
    return not _plain_name(name).startswith(_WITHOUT_BF16)


def _plain_name(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())
