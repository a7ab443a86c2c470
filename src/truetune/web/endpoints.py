"""The page's API, for `gradio_client`."""

from collections.abc import Iterator
from contextlib import contextmanager

import gradio as gr

from truetune import console
from truetune.config import RunConfig, build_config
from truetune.config.dialects import OWN
from truetune.config.dialects.spelling import is_setting, plain_key
from truetune.errors import InputError, TruetuneError
from truetune.web.runs import Runs


def add(runs: Runs) -> None:
    """Add the endpoints to the page that is being built. Gradio reads their names, types and docstrings."""

    def train(settings: dict) -> str:
        """Check these settings and their data, queue the run, and return its folder."""
        with _refusals():
            return runs.start(_config(settings))

    def status(run: str) -> dict:
        """Return a run's status, its progress, its last losses and the cause of its failure."""
        with _refusals():
            found = runs.get(run)
        latest = {key: value for line in found.metrics() for key, value in line.items()}
        return {
            "status": found.status,
            "step": found.step(),
            "total_steps": found.state.total_steps,
            "loss": latest.get("loss"),
            "eval_loss": latest.get("eval_loss"),
            "error": str(found.cause) if found.cause else None,
        }

    def stop(run: str) -> str:
        """Ask a run to save and stop, and return its status."""
        with _refusals():
            runs.stop(run)
            return runs.get(run).status

    def resume(run: str) -> str:
        """Queue a stopped or failed run again, and return its status."""
        with _refusals():
            return runs.get(runs.resume(run)).status

    for endpoint in (train, status, stop, resume):
        gr.api(endpoint, api_name=endpoint.__name__)


def _config(given: object) -> RunConfig:
    """Read truetune's own settings only: other trainers' configs can name files outside the page's folders."""
    if not isinstance(given, dict):
        raise InputError('settings must be a mapping, as in {"model": ..., "data": ...}.')
    for key in given:
        if not is_setting(key) and OWN.rule(plain_key(key)):
            raise InputError(f"{key} is another trainer's name. truetune convert gives truetune's.")
    return build_config(RunConfig(), **given)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except TruetuneError as error:
        raise gr.Error(console.printable(str(error)), print_exception=False) from None
