"""`truetune verify`: check the request, open the run, and compare an endpoint with it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from truetune import console
from truetune.core.schemes import SCHEMES
from truetune.endpoint import Endpoint
from truetune.errors import InputError
from truetune.exporting.formats import FORMATS
from truetune.exporting.verification.result import Verification
from truetune.notices import recorded_notices
from truetune.runs.opening import open_model

if TYPE_CHECKING:
    from truetune.exporting.verification.served import ServedModel

_MOST_PROMPTS = 64


def verify(
    run_dir: str | Path,
    url: str,
    *,
    model: str | None = None,
    data: str | Path | None = None,
    prompts: int = 8,
    max_new_tokens: int = 256,
    dtype: str | None = None,
    quantize: str | None = None,
    trust_remote_code: bool = False,
) -> Verification:
    """Send a run's own prompts to an OpenAI-compatible endpoint, and name the first thing that differs from the run.

    It compares the prompt's tokens, the system prompt, the stop token, tool calls, reasoning, and then answers and
    log-probs. The run is computed on the CPU, a tensor at a time.

    Args:
        run_dir: A finished run, a checkpoint, a model's or an adapter's folder, or a Hub id.
        url: The endpoint, such as `http://127.0.0.1:8080/v1`.
        model: The model's name at the endpoint, if it has several.
        data: Rows to take the prompts from. By default, the run's own.
        prompts: How many to send; and as many again with tools, if the rows have any.
        max_new_tokens: The longest answer to ask for.
        dtype: The type that the endpoint's weights were exported in. llama.cpp and Ollama tell it by themselves.
        quantize: Their scheme, likewise.
        trust_remote_code: Run code that comes with the model.

    Returns:
        Each check. It is false if the endpoint does not behave as the run.

    Raises:
        InputError: The request or the run's files are wrong, or there is no such endpoint.
        RunError: The endpoint stopped answering.

    Examples:
        >>> result = truetune.verify("runs/router", "http://127.0.0.1:8080/v1")
        >>> result.passed, result.difference.name, result.difference.code
        (False, 'system prompt', 'system_prompt_lost')
    """
    _check_count("prompts", prompts, _MOST_PROMPTS)
    _check_count("max_new_tokens", max_new_tokens, 1 << 20)
    named_type = _checked_type(dtype, quantize)
    endpoint = Endpoint(url, "url", retries=2)
    # These import torch, which is slow.
    from truetune.data.row_encoder import RowEncoder
    from truetune.exporting.verification.checks import Checks
    from truetune.exporting.verification.questions import choose_questions
    from truetune.exporting.verification.scores import bits_of
    from truetune.exporting.verification.served import ServedModel

    with console.quiet_libraries(), recorded_notices():
        spec = open_model(run_dir, trust_remote_code)
        if not spec.head.predicts_tokens:
            raise InputError(f"{spec.name} is a reward model, which gives scores and not text. Use truetune eval.")
        served = ServedModel(endpoint, model, spec.tokenizer)
        # A template that prints the date prints today's at the endpoint.
        encoder = RowEncoder(
            spec.prompted(date=None).prompting, vocabulary=spec.vocabulary, context=spec.position_limit
        )
        questions = choose_questions(spec, encoder, data, prompts)
        bits = bits_of(named_type or served.number_type() or _scheme_in_folder(served) or spec.qat)
        checks = Checks(spec, encoder, served, questions, max_new_tokens, bits)
        return Verification(str(served), str(questions), tuple(checks.until_one_differs()))


def _check_count(name: str, value: object, most: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most:,}; got {value!r}.", settings=[name])


def _checked_type(dtype: str | None, quantize: str | None) -> str | None:
    if quantize is not None and str(quantize).lower() not in SCHEMES:
        raise InputError(f"quantize must be one of {', '.join(SCHEMES)}; got {quantize!r}.", settings=["quantize"])
    known = [name for each in FORMATS.values() for name in (*each.dtypes, *each.spellings)]
    if dtype is not None and str(dtype).lower() not in known:
        text = f"dtype must be one that export takes, such as bf16 or q4_k_m; got {dtype!r}."
        raise InputError(text, settings=["dtype"])
    name = quantize or dtype
    return name.lower() if name else None


def _scheme_in_folder(served: "ServedModel") -> str | None:
    """Return the scheme of a compressed-tensors folder that is served from this machine."""
    folder = served.local_folder()
    if folder is None:
        return None
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        groups = json.loads((folder / "config.json").read_bytes())["quantization_config"]["config_groups"]
        for group in groups.values():
            is_float = group["weights"]["type"] == "float"
            if group["weights"]["num_bits"] == 4:
                return "nvfp4" if is_float else "w4a16"
            return "fp8" if is_float else "w8a8"
    return None
