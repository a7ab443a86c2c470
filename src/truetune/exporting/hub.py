"""Pushing a model to the Hugging Face Hub. Only files on a fixed list leave the machine."""

import json
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from truetune import console
from truetune.compat import hub_time_limit
from truetune.config import OutputSettings
from truetune.errors import InputError, RunError, first_line, server_message
from truetune.model.saved_spec import SPEC_FILE
from truetune.model.weights import checksums
from truetune.notices import notice
from truetune.reporting.card import card_text, for_repository, is_local, public_name
from truetune.runs.folder import RunFolder

_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(model|adapter)-\w+\.gguf")
_CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json", SPEC_FILE)
# transformers reads these wherever it finds them.
_PROMPTING = re.compile(
    r"generation_config\.json|chat_template\.(jinja|json)|additional_chat_templates/\w+\.jinja"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|tekken)\.json|merges\.txt|vocab\.txt|(tokenizer|spiece)\.model"
    r"|((video_)?pre)?processor_config\.json"
)
_OTHERS = re.compile(
    r"README\.md|Modelfile|(configuration|modeling|tokenization)_\w+\.py|(LICENSE|NOTICE|USE_POLICY)(\.md|\.txt)?"
)
_ANSWER_SECONDS = 300
_PATH_KEYS = ("_name_or_path", "name_or_path", "base_model_name_or_path", "tokenizer_file", "vocab_file")
_ABOUT_RIGHTS = re.compile("forbidden|token|rights|permission|authoriz", re.IGNORECASE)


def check_access(output: OutputSettings) -> None:
    """Find out before training, not after it, whether the result can be pushed. Creates the repository."""
    if output.push_to_hub:
        output.need("hub_model_id")
        open_repository(str(output.hub_model_id), output.hub_private_repo)


def push(run_dir: str | Path, hub_model_id: str, private: bool = True) -> str:
    """Upload the model in a folder as one commit, and return its address."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    folder = Path(run_dir)
    names = model_files(folder)
    try:
        repository, present = open_repository(hub_model_id, private)
        additions = [CommitOperationAdd(name, shared_content(folder / name, repository)) for name in names]
        deletions = [CommitOperationDelete(name) for name in _superseded(present, names)]
        console.say(f"Pushing {len(names)} files to {repository}")
        with hub_time_limit(_ANSWER_SECONDS), _progress_shown():
            message = "Upload a model trained with truetune"
            HfApi().create_commit(repository, [*additions, *deletions], commit_message=message)
    except Exception as error:  # the client raises its own errors, those of its HTTP library, and OSError
        if isinstance(error, InputError):
            cause = str(error)
        else:
            cause = f"Cannot push to {hub_model_id}: {_cause(error)}"
        again = ["truetune", "export", str(folder), "--push_to_hub", "--hub_model_id", hub_model_id]
        if not private:
            again += ["--hub_private_repo", "false"]
        text = f"{cause}\nThe model is safe in {folder}."
        raise RunError(text, remedy=f"To push it: {shlex.join(again)}", code="push_failed") from None
    return f"{HfApi().endpoint}/{repository}"


def model_files(folder: Path) -> list[str]:
    """Return `shareable_files` of a folder that must hold an undamaged model or adapter."""
    names = shareable_files(folder)
    if not any(map(_WEIGHTS.fullmatch, names)):
        raise InputError(f"{folder} holds no model to push. If it is a run that has not finished, resume it first.")
    checksums.verify(folder)
    return names


def shareable_files(folder: Path) -> list[str]:
    """List the weights, configs, tokenizer and card. Never data, samples, settings, logs or checkpoints."""
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    names = sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return [name for name in names if _is_loaded(name) or _WEIGHTS.fullmatch(name) or _OTHERS.fullmatch(name)]


def shared_content(path: Path, repository: str | None = None) -> Path | bytes:
    """Return a file as others are to get it: no config names a local folder, and our card names the repository."""
    run = RunFolder(path.parent)
    if path.name == "README.md" and run.exists() and path.read_bytes() == card_text(run, run.path).encode():
        return card_text(run, run.path, repository).encode()
    if path.name == "README.md" and repository and not run.exists():  # an export's
        return for_repository(path.read_bytes(), repository)
    if path.name not in _CONFIGS:
        return path
    config = json.loads(path.read_text(encoding="utf-8"))
    local_keys = [key for key in _PATH_KEYS if isinstance(config.get(key), str) and is_local(config[key])]
    if not local_keys:
        return path
    if "base_model_name_or_path" in local_keys:
        notice(
            "local_base",
            "The adapter's base model is a local folder, so others cannot load the adapter.",
            remedy="To share a whole model, export the run with `to` and `push_to_hub`.",
        )
    return json.dumps(config | {key: public_name(config[key]) for key in local_keys}, indent=2).encode()


def open_repository(hub_model_id: str, private: bool) -> tuple[str, list[str]]:
    """Return the full name of a repository that can be written to, created if need be, and the files in it."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(hub_model_id)
    except HFValidationError:
        remedy = "Give `hub_model_id` as owner/name."
        raise InputError(f"{hub_model_id!r} is not a repository's name.", remedy=remedy) from None
    if not get_token():
        remedy = "Set HF_TOKEN, or run: hf auth login"
        raise InputError("A push to the Hub needs a token that may write.", remedy=remedy, code="no_hub_token")
    api = HfApi()
    try:
        with hub_time_limit(_ANSWER_SECONDS):
            repository = api.create_repo(hub_model_id, private=private, exist_ok=True).repo_id
            api.auth_check(repository, write=True)  # an existing repository passes the call above with any token
            info = api.model_info(repository, timeout=_ANSWER_SECONDS)
    except Exception as error:
        raise InputError(f"Cannot write to {hub_model_id} on the Hub: {_cause(error)}") from None
    if private and not info.private:
        raise InputError(
            f"{repository} exists and is public, so anyone could download the model.",
            remedy="Choose another `hub_model_id`, or allow it with `hub_private_repo=false`.",
        )
    if info.private and not private:
        notice("stays_private", f"{repository} exists and is private. It stays so until you change that on the Hub.")
    return repository, [file.rfilename for file in info.siblings or ()]


@contextmanager
def _progress_shown() -> Iterator[None]:
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    hidden = are_progress_bars_disabled()
    if sys.stderr.isatty():
        enable_progress_bars()
    try:
        yield
    finally:
        if hidden:
            disable_progress_bars()


def _cause(error: BaseException) -> str:
    """Word a failure. The server's own words come first: a 403 can mean a full quota as well as the wrong token."""
    status = _status_behind(error)
    if status is None:
        if any("Timeout" in type(cause).__name__ for cause in _causes(error)):
            return f"the server did not answer within {_ANSWER_SECONDS} seconds."
        return first_line(error)
    said = server_message(error)
    if said:
        answer = f"the server answered {status}: {said.rstrip('.')}."
    else:
        answer = f"the server answered {status}."
    if status == 401:
        return f"{answer} The token was refused. Set HF_TOKEN to a valid one, or run: hf auth login"
    if status == 403 and (not said or _ABOUT_RIGHTS.search(said)):
        return f"{answer} The token may not write there. Check the owner's name, and use a token with write access."
    return answer


def _status_behind(error: BaseException) -> int | None:
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if response is not None:
            return int(response.status_code)
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those that it wraps, as that of a failed upload does."""
    while error is not None:
        yield error
        error = error.__cause__


def _is_loaded(name: str) -> bool:
    """Return whether `from_pretrained` would take a file of this name for a part of the model."""
    if _WEIGHTS.fullmatch(name):
        return "safetensors" in name
    return name in _CONFIGS or bool(_PROMPTING.fullmatch(name))


def _superseded(present: list[str], pushed: list[str]) -> list[str]:
    """List an earlier model's files, which `from_pretrained` would load in place of the new ones or on top of them."""
    if not any(name.endswith(".safetensors") for name in pushed):
        return []
    stale = sorted(set(filter(_is_loaded, present)) - set(pushed))
    if stale:
        notice("hub_replaced", f"The new model replaces {', '.join(stale)}, which stay in the repository's history.")
    return stale
