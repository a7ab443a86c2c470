"""Errors that are shown to the user as a short message, with no traceback."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Self

from truetune.notices import Notice

# Names a file in which a command that fails leaves its error, as JSON. The page's queue reads it.
FAILURE_FILE_VARIABLE = "TRUETUNE_FAILURE_FILE"
# CUDA's errors after which every call in the process fails.
_GPU_FAULTS = (
    *("illegal memory access", "illegal instruction", "misaligned address", "device-side assert", "launch failure"),
    *("invalid program counter", "hardware stack error", "uncorrectable ECC", "launch timed out"),
)


class TruetuneError(Exception):
    """An error that the user can act on. Its arguments are those of a `Notice`, which it keeps as `notice`.

    Examples:
        >>> error = TruetuneError("No row fits in 64 tokens.", remedy="Raise `max_length`.")
        >>> error.settings
        ('max_length',)
    """

    exit_status = 1

    def __init__(self, text: str = "", *, settings: Iterable[str] = (), remedy: str = "", code: str = "error") -> None:
        super().__init__(text)
        self.notice = Notice(code, str(text), tuple(settings), remedy)

    def __str__(self) -> str:
        return str(self.notice)

    @property
    def settings(self) -> tuple[str, ...]:
        """The settings that the error concerns."""
        return self.notice.settings

    @classmethod
    def from_notice(cls, notice: Notice, prefix: str = "") -> Self:
        """Make an error of a notice, such as another error's, with `prefix` before its text."""
        return cls(prefix + notice.text, settings=notice.settings, remedy=notice.remedy, code=notice.code)


class InputError(TruetuneError, ValueError):
    """A setting, a file or a row is wrong. The message says where, why and what to do."""

    exit_status = 2


class RunError(TruetuneError, RuntimeError):
    """A run started and could not go on."""


class Interrupted(RunError):
    """A signal stopped the run, after it saved a checkpoint."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the {module.partition('.')[0]} package ({error}). "
            f'Install it from the truetune checkout with: pip install ".[{extra}]" (the truetune[{extra}] extra)'
        ) from None


def first_line(error: BaseException) -> str:
    """Return the gist of a library's error, for use inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def notice_of(error: Exception) -> Notice:
    """Return any error as a record that can be stored, and worded by a front end."""
    if lost_gpu(error):
        return gpu_fault_error(error).notice
    if isinstance(error, TruetuneError):
        return error.notice
    return Notice("unexpected_error", f"{type(error).__name__}: {first_line(error)}")


def server_message(error: BaseException | None) -> str | None:
    """Return what the Hub itself said, if its answer is behind this error."""
    while error is not None and not getattr(error, "server_message", None):
        error = error.__cause__
    return " ".join(error.server_message.split())[:500] if error else None  # type: ignore[attr-defined]


def check_version(what: str, found: object, newest: int) -> None:
    """Refuse a stored format that this release does not know."""
    if type(found) is not int or not 1 <= found <= newest:
        raise InputError(f"{what} has format version {found!r}; this truetune reads up to {newest}. Upgrade truetune.")


def lost_gpu(error: BaseException | None) -> BaseException | None:
    """Return the fault behind this error that has left the process unable to use its GPU, if there is one."""
    fault = None
    while error is not None:
        is_cuda_error = isinstance(error, RuntimeError) and not isinstance(error, TruetuneError)
        if is_cuda_error and any(words in str(error) for words in _GPU_FAULTS):
            fault = error
        error = error.__context__
    return fault


def gpu_fault_error(error: BaseException) -> RunError:
    """Word an error for which `lost_gpu` holds. CUDA reports a fault late, so the call that met it says nothing."""
    return RunError(
        f"The GPU faulted, and this process cannot use it again: {first_line(lost_gpu(error) or error)}.",
        remedy="Start again in a new process with `fast_paths=false`: a run resumes from its last checkpoint. "
        "If it faults then too, set CUDA_LAUNCH_BLOCKING=1 and TRUETUNE_DEBUG=1 to see where, and look for Xid errors "
        "in the system's log.",
        code="gpu_fault",
    )


@contextmanager
def gpu_faults_explained() -> Iterator[None]:
    """Raise `gpu_fault_error` in place of whatever a fault on the GPU raises. It also serves as a decorator."""
    try:
        yield
    except Exception as error:
        if lost_gpu(error):
            raise gpu_fault_error(error) from error
        raise


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error says that a device or the host ran out of memory."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return type(error).__name__.endswith("MemoryError") or any(word in str(error) for word in words)
