"""The schemes of `--quantize` and `qat`, by name. `model/schemes/` has their arithmetic."""

from typing import Literal

SchemeName = Literal["w4a16", "w8a8", "fp8", "nvfp4"]
SCHEMES: dict[SchemeName, str] = {
    "w4a16": "4-bit weights",
    "w8a8": "8-bit integer weights and activations",
    "fp8": "FP8 weights and activations",
    "nvfp4": "4-bit float weights and activations",
}
