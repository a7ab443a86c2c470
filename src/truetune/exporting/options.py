"""What an export is asked for."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The arguments of `truetune.export` that decide what the files hold. None leaves one open."""

    dtype: str | None = None
    quantize: str | None = None
    dequantize: bool | None = None
    calibration_data: str | Path | None = None
    calibration_tokens: int | None = None
    device: str | None = None
    converter: str | Path | None = None
    llama_cpp: str | Path | None = None
