"""`precision: fp8`, emulated on a CPU, beside bf16."""

import pytest
import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import truetune
from tests.helpers.layout_runs import BF16, FSDP, Runs, assert_same_run
from tests.helpers.tiny import sft_rows, write_jsonl
from tests.helpers.workers import train_on
from truetune.compat import float8_product
from truetune.errors import InputError
from truetune.model import fp8


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("fp8"))


def curve(result):
    return torch.tensor([line["loss"] for line in result.metrics if "loss" in line])


def with_product(monkeypatch, change):
    """Have `change(product, x, weight)` stand for the FP8 product."""

    def changed(config):
        product = float8_product(config)
        return lambda x, weight: change(product, x, weight)

    monkeypatch.setattr(fp8, "float8_product", changed)


def test_the_curve_follows_that_of_bf16(runs, tmp_path):
    longer = {"data": str(write_jsonl(tmp_path / "rows.jsonl", sft_rows(120))), "micro_batch_tokens": 256}
    wide = runs.alone("wide", "sft", precision="bf16", **longer)
    narrow = runs.alone("wide", "sft", precision="fp8", **longer)
    learned = float(curve(wide)[0] - curve(wide)[-5:].mean())
    assert learned > 1
    assert 0 < (curve(narrow) - curve(wide)).abs().max() < 0.05 * learned
    assert narrow.eval["eval_loss"] == pytest.approx(wide.eval["eval_loss"], abs=0.02 * learned)


def test_the_update_is_the_same_under_fsdp_and_in_other_micro_batches(runs):
    other = FSDP | {"micro_batch_tokens": 64, "gradient_checkpointing": True}
    found = train_on(2, **runs.settings("wide", "sft", precision="fp8", **other))
    assert_same_run(found, runs.alone("wide", "sft", precision="fp8"), BF16)


@pytest.mark.parametrize("more", [{}, {"lora_r": 16}])
def test_every_projection_of_a_training_pass_is_in_fp8_and_none_of_an_evaluation(runs, monkeypatch, more):
    calls = []

    def counted(product, x, weight):
        calls.append(weight.shape)
        return product(x, weight)

    with_product(monkeypatch, counted)
    result = truetune.train(**runs.settings("wide", "sft", precision="fp8", micro_batch_tokens=1024, **more))
    assert len(calls) == len(set(calls)) + result.steps * 2 * 7  # the check of each shape; two blocks a step


def test_the_product_is_that_of_torchaos_own_layer():
    config = Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp")
    object.__setattr__(config, "emulate", True)
    layer = torch.nn.Linear(32, 48, bias=False).bfloat16()
    x = torch.randn(5, 32).bfloat16()
    theirs = convert_to_float8_training(layer, config=config)(x)
    assert torch.equal(float8_product(config)(x, layer.weight), theirs)
    assert not torch.equal(layer(x), theirs)


def test_a_wrong_product_stops_the_run(runs, monkeypatch):
    with_product(monkeypatch, lambda product, x, weight: 1.1 * product(x, weight))
    with pytest.raises(InputError, match=r"FP8 products of .* the output is off by 1\d%"):
        truetune.train(**runs.settings("wide", "sft", precision="fp8"))


def test_what_fp8_cannot_serve_is_refused(runs):
    with pytest.raises(InputError, match="blocks have none"):
        truetune.train(**runs.settings("gpt2", "sft", precision="fp8"))
    with pytest.raises(InputError, match="rounding"):
        truetune.train(**runs.settings("wide", "dpo", precision="fp8"))
