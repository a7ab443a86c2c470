"""`truetune plan`, and fitting a run to its device. How close the estimate comes is in benchmarks/memory_plan.py."""

import re
import shlex

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import LlamaConfig

import truetune
from tests.helpers.tiny import make_tokenizer, sft_rows, write_jsonl
from truetune.cli.main import main
from truetune.distributed.device_memory import container_limits
from truetune.notices import recorded_notices
from truetune.planning import memory, planner
from truetune.planning.estimate import Estimator
from truetune.planning.hardware import FASTEST_GPUS, GIB, gpu_bytes
from truetune.runs.given import read_given
from truetune.runs.setup import open_run


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Flags for Llama 2 7B's shape, in a folder with no weights."""
    folder = tmp_path_factory.mktemp("large")
    LlamaConfig(max_position_embeddings=4096).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    data = write_jsonl(folder / "rows.jsonl", [{"prompt": "cat", "completion": "big dog " * 900}] * 40)
    return ["plan", "--model", str(folder), "--data", data]


def test_a_plan_needs_no_weights_and_its_advice_fits(large, capsys):
    assert main([*large, "--gpu", "H100"]) == 0
    out = capsys.readouterr().out
    assert "6,738,415,616 trained of 6,738,415,616" in out
    assert re.search(r"memory: optimizer +50\.21 GiB", out)  # two fp32 moments
    assert "does not fit on H100" in out
    changes = re.findall(r": (--.*) \(", out)
    assert changes == ["--nproc 2 --fsdp", "--optim adamw_kahan", "--lora_r 16"]
    for change in changes:
        main([*large, "--gpu", "H100", *shlex.split(change)])
        assert re.search(r"verdict +fits", capsys.readouterr().out)


def test_a_small_card_is_told_to_quantise(large, capsys):
    main([*large, "--gpu", "10gb", "--lora_r", "8"])
    assert "--lora_r 8 --load_in_4bit (" in capsys.readouterr().out


@pytest.mark.parametrize("adapter", [{}, {"lora_target_modules": "q_proj,down_proj"}])
def test_the_plan_counts_what_the_run_does(tiny_llama, tmp_path, adapter):
    settings = {"model": tiny_llama, "data": sft_rows(20), "lora_r": 4, "num_train_epochs": 2, **adapter}
    plan, result = truetune.plan(**settings), truetune.train(**settings, output_dir=tmp_path)
    assert (plan.steps, plan.tokens) == (result.steps, sum(line["tokens"] for line in result.metrics))
    saved = AutoPeftModelForCausalLM.from_pretrained(tmp_path, is_trainable=True)
    assert plan.trained_parameters == saved.get_nb_trainable_parameters()[0]


def test_a_tight_device_gets_smaller_passes_and_then_checkpointing(large):
    def chosen(size):
        settings = truetune.plan(model=large[2], data=large[4], lora_r=16, gpu=size).config.layout
        return settings.micro_batch_tokens, settings.gradient_checkpointing

    roomy, checkpoints = chosen("400gb")
    assert 4096 <= roomy < 16384 and not checkpoints
    sharded = truetune.plan(model=large[2], data=large[4], gpu="400gb", nproc=2, fsdp=True)
    assert sharded.config.layout.micro_batch_tokens > roomy
    assert chosen("48gb")[1] is False
    assert chosen("18gb")[1] is True


def test_a_sharded_run_recomputes_to_make_fewer_passes(large):
    def chosen(**layout):
        return truetune.plan(model=large[2], data=large[4], gpu="a100-40gb", nproc=8, batch_size=40, **layout).config

    alone = chosen(lora_r=16).layout
    sharded = chosen(fsdp=True).layout
    assert not alone.gradient_checkpointing
    assert 0 < sharded.checkpointed_layers < 32 and sharded.micro_batch_tokens > 9000


def test_gpus_that_would_wait_for_the_host_are_told_a_batch_size(large):
    def said(**settings):
        config, _ = read_given(None, {"model": large[2], "data": sft_rows(4096), "lora_r": 16, **settings})
        setup = open_run(config.updated(precision="bf16"), 8)
        estimator = Estimator.of(setup, "cuda", FASTEST_GPUS, 8)
        with recorded_notices() as notices:
            memory.say_if_the_host_limits(estimator, memory.fastest_that_fits(estimator, setup.config, 80 * GIB))
        return notices

    (notice,) = said()
    advised = int(re.search(r"batch_size=(\d+)", notice.remedy)[1])
    assert said(batch_size=advised // 2) and not said(batch_size=advised)


def test_a_plan_follows_the_fast_paths_that_were_rejected_here(large, monkeypatch):
    def plan(rejected):
        monkeypatch.setattr(planner, "_rejected_here", lambda setup: rejected)
        return truetune.plan(model=large[2], data=large[4], lora_r=16)

    card = planner._Devices("cuda", "a card", 1, 30 * GIB, 30 * GIB, "bf16", FASTEST_GPUS)
    monkeypatch.setattr(planner, "_own_devices", lambda config: card)
    whole = plan([])
    without = plan(["feed-forward blocks", "the head"])
    assert without.fits and without.config.layout.micro_batch_tokens < whole.config.layout.micro_batch_tokens
    assert ("fast paths that are off", "feed-forward blocks, the head") in without.lines()


def test_a_run_says_when_memory_slows_it(tiny_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(memory, "device_bytes", lambda device: 1 << 20)
    result = truetune.train(model=tiny_llama, data=sft_rows(4), output_dir=tmp_path)
    assert result.settings.gradient_checkpointing
    assert "uses activation checkpointing, which is slower" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/job/task", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:cpu:/x\n3:memory:/hidden",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_is_found(tmp_path, membership, folder, names):
    (tmp_path / "self").write_text(membership)
    (tmp_path / folder).mkdir()
    for name, text in {names[0]: "1000\n", names[1]: "300\n", "memory.stat": f"{names[2]} 50\n"}.items():
        (tmp_path / folder / name).write_text(text)
    assert container_limits(tmp_path, tmp_path / "self") == [(1000, 750)]


def test_gpu_names():
    assert gpu_bytes("RTX 4090") == gpu_bytes("4090")
    assert gpu_bytes("NVIDIA A100 80GB") == gpu_bytes("a100") > gpu_bytes("A100-40GB") > gpu_bytes("24gb") == 24 * GIB
    with pytest.raises(truetune.InputError, match="h100"):
        gpu_bytes("abacus")


def test_long_examples_get_room_to_share_their_system_text(tiny_llama):
    rows = [row | {"system": "big dog " * 600} for row in sft_rows(3)]
    long_context = {"model_config": {"max_position_embeddings": 2048}, "device": "cpu"}
    longest = truetune.inspect(model=tiny_llama, data=rows, **long_context).summary.longest
    assert (
        1024
        < longest
        < truetune.plan(model=tiny_llama, data=rows, **long_context).config.layout.micro_batch_tokens - 200
    )


def test_a_card_with_no_bf16_is_advised_fp16(large, capsys):
    main([*large, "--gpu", "v100-32gb", "--lora_r", "256", "--precision", "fp32"])
    assert "Compute in 16 bits: --precision fp16" in capsys.readouterr().out


def test_an_old_card_is_known_by_its_full_name(large):
    plan = truetune.plan(model=large[2], data=large[4], lora_r=8, gpu="Tesla T4")
    assert plan.config.training.precision == "fp16" and plan.capacity == plan.available


def test_a_busy_devices_capacity_is_all_of_its_memory(tiny_llama, monkeypatch):
    monkeypatch.setattr("truetune.planning.planner.device_bytes", lambda device: 1 << 20)
    plan = truetune.plan(model=tiny_llama, data=sft_rows(4), device="cpu")
    assert not plan.fits and plan.peak < plan.capacity
