"""What is refused before weights load, and the small pieces that layouts are made of. One process is enough."""

import json
import math
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, modeling_utils

import truetune
from tests.helpers.tiny import make_model, sft_rows, write_jsonl
from truetune.config import LayoutSettings, RunConfig
from truetune.core.batch import to_device
from truetune.distributed import rules
from truetune.distributed.deepspeed_config import check_agrees, engine_config
from truetune.distributed.launch.cluster import Place, find_place, first_host
from truetune.distributed.mesh import Axis, Mesh, Sharding
from truetune.distributed.parallelize import Parallelizer
from truetune.distributed.pipeline_parallel import layers_of
from truetune.distributed.rules import process_count, why_refused
from truetune.distributed.shards import ShardSpec
from truetune.model.loading import load_model
from truetune.notices import recorded_notices
from truetune.runs.models.reading import read_spec

TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
CONTEXT = {"context_parallel_size": 2}


@pytest.mark.parametrize(
    ("layout", "family", "processes", "words"),
    [
        (TENSOR | PIPELINE, "llama", 6, "nproc=4"),
        ({"deepspeed": "zero.json", "fsdp": True}, "llama", 2, "Leave one out"),
        (PIPELINE | {"load_in_4bit": True}, "llama", 2, "with fsdp"),
        ({"deepspeed": "zero.json", "optim": "adafactor"}, "llama", 2, 'optim="adamw"'),
        (TENSOR | {"use_dora": True, "lora_r": 2}, "llama", 2, "Use fsdp"),
        ({"tensor_parallel_size": 4}, "llama", 4, "num_key_value_heads is 2, which divides by 2"),
        ({"pipeline_parallel_size": 3}, "llama", 3, "it has 2 layers"),
        (PIPELINE, "mixtral", 2, "experts"),
        (PIPELINE, "opt", 2, "no pipeline plan"),
        (TENSOR, "bloom", 2, "no plan"),
        (CONTEXT | TENSOR, "llama", 2, "tensor_parallel_size x context_parallel_size is 4"),
        (CONTEXT | {"packing": False}, "llama", 2, "cannot be used with packing false"),
        ({"context_parallel_size": 8}, "llama", 8, "it has 4 attention heads"),
        ({"expert_parallel_size": 2, "fsdp": True} | TENSOR, "mixtral", 4, "cannot be used with tensor_parallel_size"),
        ({"expert_parallel_size": 2, "fsdp": True}, "mixtral", 3, "nproc=2"),
        ({"expert_parallel_size": 3, "fsdp": True}, "mixtral", 3, "8 experts, which divides by 2, 4, 8"),
        ({"expert_parallel_size": 2, "fsdp": True}, "llama", 2, "needs stacked experts"),
        (CONTEXT, "qwen3_next", 2, "linear_attention layers"),
    ],
)
def test_a_refusal_names_what_works(layout, family, processes, words):
    assert words in str(why_refused(RunConfig.of(**layout), make_model(family).config, processes))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "olmo2"])
def test_the_usual_families_divide_both_ways(family):
    assert why_refused(RunConfig.of(**TENSOR, **PIPELINE, fsdp=True), make_model(family).config, 8) is None


def test_layers_with_other_numbers_of_heads_must_each_divide():
    def refusal(heads):
        layers = {"layer_types": ["sliding_attention", "full_attention"], "attention_k_eq_v": True}
        sizes = {"num_key_value_heads": 4, "num_global_key_value_heads": heads, "head_dim": 16, "global_head_dim": 32}
        return why_refused(RunConfig.of(**TENSOR), make_model("gemma4_unified_text", **layers, **sizes).config, 2)

    assert "num_key_value_heads is 1" in str(refusal(1))
    assert refusal(2) is None


def test_a_multimodal_model_is_sent_to_fsdp():
    assert "Use fsdp" in str(why_refused(RunConfig.of(**TENSOR), AutoConfig.for_model("gemma3"), 2))


def test_a_cpu_gets_as_many_workers_as_the_layout_needs():
    assert process_count(LayoutSettings(device="cpu")) == 1
    assert process_count(LayoutSettings(device="cpu", **TENSOR, **PIPELINE)) == 4


def test_windows_with_two_gpus_gets_one_process_and_a_notice(monkeypatch):
    monkeypatch.setattr(rules, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with recorded_notices() as notices:
        assert process_count(LayoutSettings()) == 1
    assert "One process is used, not 2" in notices[0].text
    with pytest.raises(truetune.InputError, match=r"tensor_parallel_size .* WSL"):
        process_count(LayoutSettings(**TENSOR))


def test_a_count_that_does_not_divide_starts_nothing(tiny_llama, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", sft_rows(2))
    with pytest.raises(truetune.InputError, match="does not divide"):
        truetune.train(model=tiny_llama, data=data, output_dir=tmp_path / "run", device="cpu", nproc=3, **TENSOR)
    assert not (tmp_path / "run").exists()


def zero(tmp_path, config, **settings):
    file = tmp_path / "zero.json"
    file.write_text(config if isinstance(config, str) else json.dumps({"zero_optimization": {"stage": 2}} | config))
    return RunConfig.of(
        deepspeed=str(file), batch_size=8, learning_rate=1e-4, precision="bf16", optim="adamw", **settings
    )


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"train_batch_size": 32}, "train_batch_size to 32, but batch_size is 8"),
        ({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}, "per_gpu to 2, but batch_size is 8"),
        ({"optimizer": {"params": {"lr": 0.01}}}, "optimizer.params.lr to 0.01, but learning_rate is 0.0001"),
        ({"optimizer": {"params": {"betas": [0.8, "auto"]}}}, "betas.0 to 0.8, but adam_beta1 is 0.9"),
        ({"optimizer": {"type": "Lamb"}}, '"Lamb", but optim is adamw'),
        ({"scheduler": {"type": "WarmupLR"}}, '"WarmupLR", but lr_scheduler_type is linear'),
        ({"fp16": {"enabled": True}}, "fp16.enabled to true, but precision is bf16"),
        ({"gradient_clipping": 0.5}, "gradient_clipping to 0.5, but max_grad_norm is 1.0"),
        ({"zero_optimization": {"stage": 4}}, "must be 1, 2 or 3"),
        ({"pipeline": {"stages": 2}}, "pipeline is not supported"),
        ("[1", "not valid JSON"),
        ("[]", "must be 1, 2 or 3"),
        ('{"a": 1, "a": 2}', "a is given twice"),
    ],
)
def test_a_deepspeed_value_that_contradicts_a_setting_names_both(tmp_path, config, words):
    with pytest.raises(truetune.InputError, match=words):
        check_agrees(zero(tmp_path, config), 2)


def test_auto_values_come_from_the_settings_and_the_model(tmp_path):
    config = {
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": "auto"},
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "betas": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": 0, "warmup_max_lr": "auto"}},
    }
    check_agrees(settings := zero(tmp_path, config), 2)
    given = engine_config(settings.layout.deepspeed, settings.training.precision, hidden_size=32)
    assert given["zero_optimization"] == {"stage": 3, "reduce_bucket_size": 1024}
    assert given["bf16"]["enabled"] and not given["fp16"]["enabled"]


@pytest.mark.parametrize(
    ("hosts", "first"), [("gpu[07-09,12],x", "gpu07"), ("a,b[1-2]", "a"), ("r[1-2]n[03,05]", "r1n03"), ("one", "one")]
)
def test_the_first_host_of_a_slurm_list(hosts, first):
    assert first_host(hosts) == first


def test_a_batch_script_alone_is_not_a_worker():
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
    assert find_place(job) is None
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "n[1-2]", "MASTER_PORT": "29400"}
    assert find_place(job | step) == Place(3, 4, 1, "n1", 29400)


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(0, 1), st.integers(1, 5))
def test_shards_hold_what_chunking_gives(length, parts, size, dim, data_size):
    shape = [5, 5]
    shape[dim] = length * parts * size
    whole, covered = torch.arange(math.prod(shape)).view(shape), torch.zeros(shape)
    for rank in range(size):
        share = torch.cat([part.chunk(size, dim)[rank] for part in whole.chunk(parts, dim)], dim)
        chunks = [*share.chunk(data_size), *[share[:0]] * data_size]
        for data_rank in range(data_size):
            spec = ShardSpec.whole(shape).divided(dim, rank, size, parts).rows(data_rank, data_size)
            assert torch.equal(spec.take(whole, whole.device), chunks[data_rank])
            for outer, _ in spec.blocks():
                covered[outer] += 1
    assert (covered == 1).all()


@given(st.integers(1, 8), st.integers(0, 30))
def test_stages_share_the_layers_evenly(stages, more):
    shares = [layers_of(Axis(stage, tuple(range(stages))), stages + more) for stage in range(stages)]
    assert [layer for share in shares for layer in share] == list(range(stages + more))
    assert len(shares[-1]) == min(map(len, shares)) >= max(map(len, shares)) - 1


@pytest.mark.parametrize("axis", ["data", "tensor", "stage"])
def test_a_rank_loads_half_of_the_blocks(tiny_llama, axis):
    settings = RunConfig.of(model=tiny_llama, precision="fp32")
    axes = {axis: Axis(1, (0, 1))}
    if axis == "data":
        axes["sharding"] = Sharding(axes["data"])
    mesh = Mesh(torch.device("cpu"), config=LayoutSettings(fsdp=axis == "data"), **axes)
    parallelizer = Parallelizer(read_spec(settings), settings, mesh)
    matrices = [p for p in parallelizer.load(384, ()).model.layers.parameters() if p.ndim > 1]
    assert {p.untyped_storage().nbytes() for p in matrices} == {4}
    aside = [kept.part for kept in parallelizer.loader._parts.values() if kept.part is not None]
    assert 2 * sum(part.untyped_storage().nbytes() for part in aside) == sum(4 * p.numel() for p in matrices)


def test_sharded_loading_reserves_no_room_for_the_whole_quantised_model(tiny_llama, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", reserve := mock.Mock())
    settings = RunConfig.of(model=tiny_llama, precision="fp32", load_in_4bit=True, lora_r=2)
    mesh = Mesh(torch.device("cpu"), config=LayoutSettings(fsdp=True), sharding=Sharding(Axis(1, (0, 1))))
    Parallelizer(read_spec(settings), settings, mesh).load(384, ())
    assert not reserve.called
    load_model(read_spec(settings), settings, mesh.device, 384)
    assert reserve.called


def test_only_cuda_copies_without_blocking():
    for kind in ("mps", "cuda"):
        tensor = mock.Mock()
        to_device(tensor, torch.device(kind))
        assert ("non_blocking" in str(tensor.mock_calls)) == (kind == "cuda")
    sources = Path(truetune.__file__).parent.rglob("*.py")
    copying = {file.name for file in sources if "non_blocking" in file.read_text(encoding="utf-8")}
    assert copying == {"batch.py", "blocks.py"}
