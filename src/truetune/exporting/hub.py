"""Pushing a model to the Hugging Face Hub. Only files on a fixed list leave the machine."""

import json
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from truetune import console
from truetune.config import Settings
from truetune.errors import InputError, RunError, first_line, server_message
from truetune.reporting.card import card_text, is_local, public_name
from truetune.runs.folder import RunFolder

_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|model-(f16|q8_0)\.gguf")
_CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json")
_OTHERS = re.compile(
    r"README\.md|Modelfile|generation_config\.json|chat_template\.jinja|additional_chat_templates/\w+\.jinja"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|tekken)\.json|merges\.txt|vocab\.txt|(tokenizer|spiece)\.model"
    r"|(configuration|modeling|tokenization)_\w+\.py|((video_)?pre)?processor_config\.json|chat_template\.json"
    r"|(LICENSE|NOTICE|USE_POLICY)(\.md|\.txt)?"
)
_ANSWER_SECONDS = 300
_PATH_KEYS = ("_name_or_path", "name_or_path", "base_model_name_or_path", "tokenizer_file", "vocab_file")


def check_access(settings: Settings) -> None:
    """Find out before training, not after it, whether the result can be pushed. Creates the repository."""
    if settings.push_to_hub:
        settings.need("hub_model_id")
        open_repository(str(settings.hub_model_id), settings.hub_private_repo)


def push(run_dir: str | Path, hub_model_id: str, private: bool = True) -> str:
    """Upload the model in a folder as one commit, and return its address."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    folder = Path(run_dir)
    names = model_files(folder)
    try:
        repository, present = open_repository(hub_model_id, private)
        operations: list[Any] = [CommitOperationAdd(name, _content(folder / name, repository)) for name in names]
        operations += map(CommitOperationDelete, _superseded(present, names))
        console.say(f"Pushing {len(names)} files to {repository}")
        with _waiting_with_a_limit(), _progress_shown():
            HfApi().create_commit(repository, operations, commit_message="Upload a model trained with truetune")
    except Exception as error:  # the client raises its own errors, those of its HTTP library, and OSError
        again = ["truetune", "export", str(folder), "--push_to_hub", "--hub_model_id", hub_model_id]
        again += [] if private else ["--hub_private_repo", "false"]
        cause = str(error) if isinstance(error, InputError) else f"Cannot push to {hub_model_id}: {_cause(error)}"
        raise RunError(f"{cause}\nThe model is safe in {folder}. To push it: {shlex.join(again)}") from None
    return f"{HfApi().endpoint}/{repository}"


def model_files(folder: Path) -> list[str]:
    if not any(map(_WEIGHTS.fullmatch, names := shareable_files(folder))):
        raise InputError(f"{folder} holds no model to push. If it is a run that has not finished, resume it first.")
    return names


def shareable_files(folder: Path) -> list[str]:
    """Weights, configs, tokenizer and card. Never data, samples, settings, logs or checkpoints."""
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    names = sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return [name for name in names if name in _CONFIGS or _WEIGHTS.fullmatch(name) or _OTHERS.fullmatch(name)]


def open_repository(hub_model_id: str, private: bool) -> tuple[str, list[str]]:
    """The full name of a repository that can be written to, created if need be, and the files in it."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(hub_model_id)
    except HFValidationError:
        raise InputError(f"hub_model_id {hub_model_id!r} is not a repository's name. Give it as owner/name.") from None
    if not get_token():
        raise InputError("push_to_hub needs a token that may write. Set HF_TOKEN, or run: hf auth login")
    api = HfApi()
    try:
        with _waiting_with_a_limit():
            repository = api.create_repo(hub_model_id, private=private, exist_ok=True).repo_id
            api.auth_check(repository, write=True)  # an existing repository passes the call above with any token
            info = api.model_info(repository, timeout=_ANSWER_SECONDS)
    except Exception as error:
        raise InputError(f"Cannot write to {hub_model_id} on the Hub: {_cause(error)}") from None
    if private and not info.private:
        raise InputError(
            f"{repository} exists and is public, so anyone could download the model. "
            "Choose another hub_model_id, or allow it with --hub_private_repo false."
        )
    if info.private and not private:
        console.notice(f"{repository} exists and is private. It stays so until you change that on the Hub.")
    return repository, [file.rfilename for file in info.siblings or ()]


@contextmanager
def _waiting_with_a_limit() -> Iterator[None]:
    """Left alone, the client waits for ever for a server that has gone silent."""
    from huggingface_hub import get_session

    session = get_session()
    before, session.timeout = session.timeout, _ANSWER_SECONDS
    try:
        yield
    finally:
        session.timeout = before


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
    """The server's own words come first: a 403 can mean a full quota as well as the wrong token."""
    answered: BaseException | None = error
    while answered is not None and getattr(answered, "response", None) is None:  # a failed upload is wrapped
        answered = answered.__cause__
    status, said = getattr(getattr(answered, "response", None), "status_code", None), server_message(error)
    if status is None:
        silent = "Timeout" in type(error).__name__
        return f"the server did not answer within {_ANSWER_SECONDS} seconds." if silent else first_line(error)
    answer = f"the server answered {status}{f': {said}' if said else ''}".rstrip(".") + "."
    if status == 401:
        return f"{answer} The token was refused. Set HF_TOKEN to a valid one, or run: hf auth login"
    if status == 403 and (not said or re.search("forbidden|token|rights|permission|authoriz", said, re.IGNORECASE)):
        return f"{answer} The token may not write there. Check the owner's name, and use a token with write access."
    return answer


def _superseded(present: list[str], pushed: list[str]) -> list[str]:
    """An earlier model's files, which `from_pretrained` would load in place of the new ones or on top of them."""
    if not any(name.endswith(".safetensors") for name in pushed):
        return []
    loaded = [name for name in present if name in _CONFIGS or (_WEIGHTS.fullmatch(name) and "safetensors" in name)]
    if stale := sorted(set(loaded) - set(pushed)):
        console.notice(f"The new model replaces {', '.join(stale)}, which stay in the repository's history.")
    return stale


def _content(path: Path, repository: str) -> Path | bytes:
    """The file, but with no folder of this machine named in a config, and the repository named in our own card."""
    run = RunFolder(path.parent)
    if path.name == "README.md" and run.exists() and path.read_bytes() == card_text(run, run.path).encode():
        return card_text(run, run.path, repository).encode()
    if path.name not in _CONFIGS:
        return path
    config = json.loads(path.read_text(encoding="utf-8"))
    local = {key: value for key in _PATH_KEYS if isinstance(value := config.get(key), str) and is_local(value)}
    if "base_model_name_or_path" in local:
        console.notice(
            "The adapter's base model is a local folder, so others cannot load the adapter. "
            "To share a whole model: truetune export RUN --to DIR --push_to_hub --hub_model_id OWNER/NAME"
        )
    public = {key: public_name(value) for key, value in local.items()}
    return json.dumps(config | public, indent=2).encode() if local else path
