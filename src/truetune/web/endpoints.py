"""The page's API, for `gradio_client`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr

from truetune import console
from truetune.config import Settings, build_settings
from truetune.config.dialects import OWN
from truetune.config.dialects.spelling import is_setting, plain_key
from truetune.errors import TruetuneError
from truetune.web.runs import Runs


def add(runs: Runs) -> None:
    def train(settings: dict) -> str:
        """Check these settings and their data, queue the run, and return its folder."""
        with _refusals():
            if not isinstance(settings, dict):
                raise TruetuneError('settings must be a mapping, as in {"model": ..., "data": ...}.')
            if foreign := [key for key in settings if not is_setting(key) and OWN.rule(plain_key(key))]:
                raise TruetuneError(f"{foreign[0]} is another trainer's name. truetune convert gives truetune's.")
            return runs.start(build_settings(Settings(), **settings))  # no dialect, as those read files unconfined

    def status(run: str) -> dict:
        """A run's status, its progress, its last losses and the cause of its failure."""
        with _refusals():
            found = runs.get(run)
        last: dict[str, Any] = {key: value for line in found.metrics() for key, value in line.items()}
        progress = {"status": found.status, "step": found.step(), "total_steps": found.state.total_steps}
        return progress | {"loss": last.get("loss"), "eval_loss": last.get("eval_loss"), "error": found.cause}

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


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except TruetuneError as error:
        raise gr.Error(console.printable(str(error)), print_exception=False) from None
