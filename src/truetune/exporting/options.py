"""What an export is asked for, and what a format accepts of that. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from truetune.errors import InputError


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


@dataclass(frozen=True, kw_only=True)
class Format:
    """A kind of file that a model can be exported as.

    Attributes:
        name: The value of `format`.
        writer: Its `Writer`, as `module:class`. It is imported when it is needed.
        extra: The package that the writer needs and the extra that installs it, if it needs one.
        dtypes: The values of `dtype`.
        default_dtype: None leaves the choice to the writer.
        spellings: Other names for those values.
        takes: The options that it reads, beside `dtype` and `dequantize`.
    """

    name: str
    writer: str
    extra: tuple[str, str] | None = None
    dtypes: tuple[str, ...]
    default_dtype: str | None = None
    spellings: Mapping[str, str] = field(default_factory=dict)
    takes: tuple[str, ...] = ()

    def with_dtype(self, options: ExportOptions) -> ExportOptions:
        """Return the options with `dtype` in this format's spelling, or refuse one that it lacks."""
        if options.dtype is None:
            return replace(options, dtype=self.default_dtype)
        spelled = str(options.dtype).lower()
        name = self.spellings.get(spelled, spelled)
        if name not in self.dtypes:
            text = f"With format {self.name}, dtype must be one of {', '.join(self.dtypes)}; got {options.dtype!r}."
            raise InputError(text, settings=["dtype"])
        return replace(options, dtype=name)
