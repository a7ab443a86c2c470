import json
import math
import sys

import pytest

from benchmarks import arithmetic, compare, contenders, records, report, scaling
from benchmarks.measure import CommandFailed, measure
from benchmarks.workloads import WORKLOADS

MEGABYTE = 10**6


def test_peak_memory_is_the_childs_own_and_not_the_callers():
    ballast = b"1" * (200 * MEGABYTE)
    cost = measure([sys.executable, "-S", "-c", f"b'1' * {50 * MEGABYTE}"])
    assert 50 * MEGABYTE < cost.peak_bytes < len(ballast)


def test_a_failed_command_reports_its_status_and_output():
    program = "import os, sys; print(os.environ['WORD']); sys.exit(3)"
    with pytest.raises(CommandFailed, match="status 3:\nbroken"):
        measure([sys.executable, "-S", "-c", program], env={"WORD": "broken"})


@pytest.mark.parametrize("name", ["sft-128", "short-dpo", "chats"])
def test_held_out_rows_are_not_trained_on(name, shared_data):
    train, held_out = WORKLOADS[name].split(shared_data)
    assert held_out
    assert not [row for row in held_out if row in train]


def test_no_pair_has_the_same_answer_twice(shared_data):
    train, held_out = WORKLOADS["short-dpo-128"].split(shared_data)
    assert all(pair["chosen"] != pair["rejected"] for pair in train + held_out)


def test_every_workload_has_full_steps_that_the_peers_micro_batch_divides():
    for workload in WORKLOADS.values():
        assert workload.train_rows % workload.settings["batch_size"] == 0
        assert workload.settings["batch_size"] % workload.peer_best["per_device_train_batch_size"] == 0


def test_the_scorer_equals_the_models_own_loss():
    import torch
    import transformers

    from benchmarks import score

    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes)).eval()
    ids, labels = [3, 7, 1, 9, 4, 2], [-100, -100, 1, -100, 4, 2]
    loss = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
    assert score.log_probability(model, (ids, [2, 4, 5])) == pytest.approx(-3 * loss)


def test_preference_metrics_are_relative_to_the_reference():
    reference = {"log_probs": [[-50.0, -10.0], [-5.0, -20.0]]}
    trained = {"log_probs": [[-40.0, -20.0], [-15.0, -20.0]]}
    loss, accuracy = report.preference_metrics(trained, reference, beta=0.1)
    assert loss == pytest.approx((math.log(1 + math.exp(-2)) + math.log(1 + math.exp(1))) / 2)
    assert accuracy == 0.5


@pytest.mark.parametrize(("adapters", "flops"), [(0, 6600), (1, 4460)])
def test_useful_arithmetic(adapters, flops):
    weights = arithmetic.Weights(blocks=100, head=25, adapters=adapters)
    assert arithmetic.useful_flops(weights, tokens=10, trained_tokens=4) == flops


def test_a_newer_log_is_refused(tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps({"version": records.FORMAT_VERSION + 1}) + "\n")
    with pytest.raises(ValueError, match="newer version"):
        records.latest(log, "any")


def test_scaling_shows_memory_for_each_further_1024_tokens():
    runs = [{"length": n, "peak_bytes": peak, "steps": [{"seconds": 2}]} for n, peak in [(1024, 1e9), (4096, 2.5e9)]]
    assert scaling.table(runs).splitlines()[-1] == "| 4,096 | 2.0 | 2048 | 2.50 | 0.50 |"


def test_a_run_on_a_busy_machine_is_flagged():
    assert report.disturbance("it", {"wall_seconds": 100, "others_cpu_seconds": 2}) == []
    assert "0.6 cores" in report.disturbance("it", {"wall_seconds": 100, "others_cpu_seconds": 60})[0]


@pytest.fixture
def compare_with_stand_ins(monkeypatch, tmp_path, capsys):
    """Runs the command with trainers that cost nothing. Gives its status, its output and who was started."""
    rows = [{"instruction": f"Say {n}.", "input": "", "output": str(n)} for n in range(100)]
    (tmp_path / "alpaca_en_demo.json").write_text(json.dumps(rows))
    started = []

    def trainer(name, seconds, peak):
        def train(settings, *_):
            started.append(name)
            steps = [{}] * settings.get("max_steps", 4)
            return {"wall_seconds": seconds + 10, "training_seconds": seconds, "peak_bytes": peak, "steps": steps}

        return train

    monkeypatch.setattr(arithmetic, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(contenders, "download", lambda model: None)
    monkeypatch.setattr(contenders, "run_peer", trainer("peer", 80, 4e9))
    monkeypatch.setattr(contenders, "run_truetune", trainer("truetune", 20, 1e9))
    monkeypatch.setattr(contenders, "run_scorer", lambda *_: {"log_probs": [[-1.0], [-5.0]], "tokens": 4})
    monkeypatch.setattr(compare, "_utilisation", lambda *_: {"useful_flops": 4e12, "matrix_product_rate": 5e11})

    def command(*flags):
        started.clear()
        status = compare.main(["--workloads=sft-64", f"--data={tmp_path}", f"--log={tmp_path / 'log.jsonl'}", *flags])
        return status, capsys.readouterr().out, list(started)

    return command


def test_the_table_gives_ratios_against_the_peers_best(compare_with_stand_ins):
    status, table, _ = compare_with_stand_ins()
    assert status == 0
    assert "| truetune | 30.0 | 20.0 | 1.00 | 3.00x | 4.00x | 25% | 1.5000 |  | 40% of 500 GFLOP/s |" in table
    assert "†" not in table


def test_only_the_same_peer_run_is_reused_and_it_is_marked(compare_with_stand_ins):
    assert compare_with_stand_ins("--reuse", "--no-score")[2] == ["peer", "truetune"]
    assert compare_with_stand_ins("--reuse")[2] == ["peer", "truetune"], "the stored run has no score"
    _, table, started = compare_with_stand_ins("--reuse")
    assert started == ["truetune"]
    assert "| 90.0† |" in table
    assert "| 3.00x† |" in table
    assert compare_with_stand_ins("--reuse", "--peer", "dtype=float32")[2] == ["peer", "truetune"]
    assert compare_with_stand_ins()[2] == ["peer", "truetune"]


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_the_peer_gets_the_format_that_the_cpu_is_fast_in(
    compare_with_stand_ins, monkeypatch, tmp_path, has_bf16, dtype
):
    monkeypatch.setattr(arithmetic, "cpu_has_bf16", lambda: has_bf16)
    compare_with_stand_ins("--no-score", "--contenders=best")
    tuning = json.loads((tmp_path / "log.jsonl").read_text())["tuning"]
    assert (tuning["dtype"], tuning.get("bf16", True)) == (dtype, has_bf16)


def test_a_contender_that_skips_steps_gets_no_ratio(compare_with_stand_ins):
    status, table, _ = compare_with_stand_ins("--set", "max_steps=1")
    assert status == 1
    assert "| truetune | failed |" in table


def test_a_cold_run_leaves_its_cache_to_the_warm_one_and_both_are_set_against_unsloth(
    compare_with_stand_ins, monkeypatch
):
    caches, run = [], contenders.run_truetune
    monkeypatch.setattr(contenders, "run_truetune", lambda *arguments: caches.append(arguments[2]) or run(*arguments))
    monkeypatch.setattr(contenders, "run_unsloth", contenders.run_peer)
    _, table, started = compare_with_stand_ins("--contenders", "unsloth", "cold", "truetune", "--unsloth=python")
    assert started == ["peer", "truetune", "truetune"]
    assert caches[0] == caches[1] and not caches[0].exists()
    assert "| truetune, cold | 30.0 | 20.0 | 1.00 | 3.00x |" in table
