import gc
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

from tests.helpers.tiny import make_tokenizer, no_waiting_for_the_disk, save_model, short_answers
from truetune.evaluation.general import PROMPTS
from truetune.files import cache_dir

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # tiny models gain nothing from threads, and tests run side by side
os.environ["OMP_NUM_THREADS"] = "1"
gc.set_threshold(50_000, 10, 10)  # the libraries make a million objects as they are imported

UNIT_TESTS = Path(__file__).with_name("unit")
# Unit tests that are left out of the quick tier, as patterns under tests/unit.
SLOW = (
    "data/test_accounting.py",
    "data/test_preparation.py",
    "data/test_streams.py",
    "data/test_templates.py",
    "exporting/test_export.py",
    "exporting/test_g*.py",
    "exporting/test_carried_over.py",
    "exporting/test_hub.py",
    "kernels/*.py",
    "model/test_adapters.py",
    "model/test_experts.py",
    "model/test_families.py",
    "model/test_vision.py",
    "objectives/test_distill.py",
    "objectives/test_grpo.py",
    "objectives/test_reward.py",
    "optim/test_kahan.py",
    "planning/test_layout_plans.py",
    "rewards/test_math.py",
    "test_editors.py",
    "training/test_loop.py",
    "web/test_pitfalls.py",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "whole_answers: in this file, a verdict's answers have their real length")


def pytest_addoption(parser):
    parser.addoption("--on-request", action="store_true", help="also run the tests that take minutes")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = {file for pattern in SLOW for file in UNIT_TESTS.glob(pattern)}
    for item in items:
        if "shared_data" in item.fixturenames:
            item.add_marker("public_data")
        elif item.path.is_relative_to(UNIT_TESTS) and item.path not in slow:
            item.add_marker("quick")


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("on_request") and not item.config.getoption("--on-request"):
        pytest.skip("takes too long for every run: add --on-request")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    cache, kernels = tmp_path_factory.mktemp("cache"), cache_dir() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (cache / "kernels").symlink_to(kernels)  # named by their source, and slow to compile
    os.environ["TRUETUNE_CACHE"] = str(cache)


@pytest.fixture(scope="session", autouse=True)
def unflushed_files():
    with no_waiting_for_the_disk():
        yield


@pytest.fixture(scope="module", autouse=True)
def libraries_are_not_scanned():
    """What earlier files imported lives on, and each full collection would spend a second on it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def length_of_answers(request):
    if request.node.get_closest_marker("whole_answers"):
        yield
    else:
        with short_answers():
            yield


@pytest.fixture(scope="module")
def few_general_prompts():
    """Cut a verdict to three of them, here and in forked workers. In small passes, ten outweigh a tiny run's steps."""
    with mock.patch("truetune.training.forgetting.PROMPTS", PROMPTS[:3]):
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data files are not in ../shared/data")
    return folder


@pytest.fixture
def tokenizer():
    """A small byte-level tokenizer with a ChatML template."""
    return make_tokenizer()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a random two-layer Llama with tied embeddings and that tokenizer."""
    return save_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    """The folder of a random two-layer GPT-2, with dropout and no chat template."""
    return save_model(tmp_path_factory.mktemp("gpt2"), "gpt2", chat=False)
