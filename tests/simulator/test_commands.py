"""A user's commands, one after another, on a simulated GPU."""

import contextlib
import io
import json

import pytest

from tests.helpers.tiny import read_jsonl, save_model, sft_rows, step_lines, write_jsonl
from tests.simulator.cards import RTX4090
from truetune.cli.main import main


def command(*arguments):
    """Return what the command said, and the operations that it ran on the card."""
    from tests.simulator import device

    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        status = main([str(argument) for argument in arguments])
    assert status == 0, said.getvalue()
    return said.getvalue(), device.counts()


@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=pytest.mark.on_request)], ids=["run", "export"])
def test_from_the_plan_to_the_answers(simulator, tmp_path, exports):
    def run(*arguments):
        said, counts = simulator.call(RTX4090, command, *arguments)
        assert "slower" not in said and "is off" not in said
        return said, counts

    model = save_model(tmp_path / "model", hidden_size=64, num_hidden_layers=1)
    rows = write_jsonl(tmp_path / "rows.jsonl", sft_rows(4))
    held_out = write_jsonl(tmp_path / "held-out.jsonl", sft_rows(2, seed=1))
    folder = tmp_path / "run"
    settings = ["--model", model, "--data", rows, "--eval_data", held_out, "--output_dir", folder]
    settings += ["--lora_r", 8, "--load_in_4bit", "--batch_size", 2, "--learning_rate", 0.01]

    assert "fits on this machine's cuda" in run("plan", *settings)[0]
    said, counts = run("train", *settings, "--max_steps", 1)
    assert "bf16" in said and "Verdict" in said
    kernels = ("norm_forward", "rotate", "activate", "softmax", "dequantize")
    assert all(counts[f"operation triton {name}"] for name in kernels)
    said, _ = run("train", *settings, "--max_steps", 2)
    assert "step 1/2" not in said and [line["step"] for line in step_lines(folder)] == [1, 2]

    if exports:
        said, counts = run("export", folder, "--to", tmp_path / "export", "--quantize", "w4a16")
        folder = tmp_path / "export"
        assert "on cuda" in said and counts["operation aten::linalg_cholesky_ex"]
        assert "quantization_config" in json.loads((folder / "config.json").read_text())
    options = ["--data", held_out, "--output_file", tmp_path / "answers.jsonl", "--max_completion_length", 3]
    assert run("generate", "--model", folder, *options)[1]["graph replays"]
    assert len(read_jsonl(tmp_path / "answers.jsonl")) == 2


def doctor():
    from tests.simulator import device
    from truetune.planning import doctor

    device.screen_kernels()
    doctor._MODELS = {"mixtral": doctor._MODELS["mixtral"] | {"num_hidden_layers": 1}}
    doctor._BLOCK_OF_8B = doctor._SIZES | doctor._GATED | {"num_hidden_layers": 1}
    doctor._TIMED = doctor.Passes(64, 128)
    return command("doctor")[0]


@pytest.mark.on_request
def test_doctor(simulator):
    said = simulator.call(RTX4090, doctor)
    print(said)
    assert RTX4090.name in said and "ms a pass" in said and "All paths agree" in said
    assert "grouped experts" in said
