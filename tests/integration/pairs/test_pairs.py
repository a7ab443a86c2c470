"""Every two features work together and keep the model's answers, or are refused before any weights are read."""

import importlib.util
import itertools
import re
import shutil

import pytest

import truetune
from tests.integration.pairs.cover import all_pairs, cover, pairs_of, sample
from tests.integration.pairs.features import FEATURES, Case, Files, refusal, short_verdicts
from tests.integration.pairs.group import Group
from tests.integration.pairs.ways_out import WAYS_OUT, Trained
from truetune.core.prompting import Prompting
from truetune.distributed.engines.engine import Engine
from truetune.model.lora import saved
from truetune.objectives import OBJECTIVES

_SAMPLED = sample(cover().trained, count=5, seed=0)


def _in_ci_or_on_request(case):
    return pytest.param(case, id=str(case), marks=() if case in _SAMPLED else pytest.mark.on_request)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with short_verdicts():
        yield Files(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="module")
def group():
    workers = Group()
    yield workers
    workers.close()


@pytest.fixture(scope="module", params=map(_in_ci_or_on_request, cover().trained))
def run(request, files, group, tmp_path_factory):
    _skip_without_extras(request.param)
    folder = tmp_path_factory.mktemp("case")
    yield Trained(request.param, files, group, folder)
    shutil.rmtree(folder)


def _skip_without_extras(case):
    extras = {"deepspeed": "deepspeed", "qlora": "bitsandbytes", "qat": "compressed_tensors"}
    for feature in extras.keys() & case:
        if not importlib.util.find_spec(extras[feature]):
            pytest.skip(f"needs {extras[feature]}")


@pytest.mark.quick
def test_the_cases_cover_every_pair():
    trained, refused = cover()
    assert FEATURES["objective"] == list(OBJECTIVES)
    assert not any(map(refusal, trained)) and all(map(refusal, refused))
    missing = set(all_pairs()).difference(*map(pairs_of, trained))
    assert missing <= {pair for case in refused for pair in pairs_of(case)}
    for pair in missing:  # no case at all could have run it
        choices = FEATURES | {kind: [name] for kind, name in pair}
        assert all(refusal(Case(*names)) for names in itertools.product(*choices.values())), pair


@pytest.mark.parametrize("way", WAYS_OUT)
def test_a_way_out_keeps_what_was_learned(run, way):
    WAYS_OUT[way](run)


def test_eval_rounds_the_reference_as_qat_did(files, tmp_path):
    WAYS_OUT["eval"](Trained(Case("dpo", "qat", "one", "file"), files, None, tmp_path))


@pytest.mark.parametrize("case", cover().refused, ids=str)
def test_a_refusal_reads_no_weights(case, files, group, tmp_path):
    """The models' folders have none."""
    settings = files.settings(case, with_weights=False) | {"output_dir": str(tmp_path / "run")}
    with pytest.raises(truetune.InputError, match=re.escape(refusal(case))):
        truetune.plan(**settings)
    with pytest.raises(truetune.InputError, match=re.escape(refusal(case))):
        if case.layout == "one":
            truetune.train(**settings)
        else:
            group.call(truetune.train, **settings)


@pytest.fixture(scope="module")
def sound(files, tmp_path_factory):
    run = Trained(Case("sft", "lora", "one", "file"), files, None, tmp_path_factory.mktemp("sound"))
    run.case = run.case._replace(layout="ddp")  # so that it is held against another run
    assert run.model  # loaded before any fault
    return run


def _one_token_too_many(monkeypatch):
    monkeypatch.setattr(OBJECTIVES["sft"], "count", lambda _, tree: tree.target_count + 1)


def _optimizer_forgets(monkeypatch):
    load = Engine.load

    def without_moments(engine, *arguments):
        load(engine, *arguments)
        engine.optimizer.state.clear()

    monkeypatch.setattr(Engine, "load", without_moments)


def _adapter_is_weaker(monkeypatch):
    load = saved.load_adapter

    def weaker(*arguments):
        model = load(*arguments)
        for _, layer in saved.lora_layers(model):
            layer.scaling["default"] *= 0.99
        return model

    monkeypatch.setattr(saved, "load_adapter", weaker)


def _no_system_prompt(monkeypatch):
    monkeypatch.setattr(Prompting, "system_prompt", property(lambda _: None, lambda *_: None))


@pytest.mark.parametrize(
    ("way", "plant", "words"),
    [
        ("layout", _one_token_too_many, "Obtained"),
        ("resume", _optimizer_forgets, "not equal"),
        ("eval", _adapter_is_weaker, "Obtained"),
        ("export", _adapter_is_weaker, "not close"),
        ("serve", _adapter_is_weaker, "Obtained"),
        ("serve", _no_system_prompt, "At index"),
    ],
)
def test_a_planted_fault_is_caught(sound, way, plant, words, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=words):
        WAYS_OUT[way](sound)
