"""A run's verdict and `truetune compare`, against the models' own forward."""

import json
import math
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import truetune
from tests.helpers.layout_runs import assert_same_verdict
from tests.helpers.tiny import pair_rows, save_model, sft_rows, write_jsonl
from truetune.cli.main import main
from truetune.evaluation.general import PROMPTS
from truetune.training import assessing, trainer
from truetune.training import verdict as run_verdict
from truetune.training.loop import Loop
from truetune.web.folders import Folders
from truetune.web.runs import Runs
from truetune.web.views import run_views, verdicts

pytestmark = pytest.mark.whole_answers

TRAINING = sft_rows(48)
HOSTILE = {"prompt": "<script>alert(1)</script> ${x}", "completion": "red red red red red red red"}
HELD_OUT = [*sft_rows(12, seed=1), HOSTILE, *(row | {"prompt": row["prompt"].upper()} for row in TRAINING[:2])]


@pytest.fixture(scope="module", autouse=True)
def without_a_clock():
    """What a verdict has time for would depend on the machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assessing, "time", SimpleNamespace(thread_time=lambda: 0.0))
        yield


@pytest.fixture(scope="module")
def settings(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    return {
        "model": tiny_llama,
        "data": write_jsonl(folder / "train.jsonl", TRAINING),
        "eval_data": write_jsonl(folder / "eval.jsonl", HELD_OUT),
        "output_dir": folder / "runs" / "tuned",
        "learning_rate": 1e-2,
        "batch_size": 12,
        "precision": "fp32",
        "device": "cpu",
    }


@pytest.fixture(scope="module")
def tuned(settings):
    return truetune.train(**settings)


def answer_log_probs(folder, question, answer):
    """The model's own log-probs at each token of a chat's answer, and those tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    asked = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
    answered = tokenizer.encode(f"{answer}<|im_end|>")
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([asked + answered])).logits[0]
    return logits[len(asked) - 1 : -1].log_softmax(1), torch.tensor(answered)


def own_loss(folder, row):
    return float(torch.nn.functional.nll_loss(*answer_log_probs(folder, row["prompt"], row["completion"])))


def test_the_verdict_has_both_models_losses(tuned, settings):
    verdict = json.loads((tuned.output_dir / "verdict.json").read_text())
    loss = verdict["metrics"]["loss"]
    start = truetune.evaluate(model=settings["model"], data=settings["eval_data"], precision="fp32")
    assert verdict == tuned.verdict and (verdict["rows"], verdict["verdict"]) == (15, "better")
    assert (loss["baseline"], loss["candidate"]) == pytest.approx((start["eval_loss"], tuned.eval["eval_loss"]))
    assert loss["interval"][0] < loss["difference"] < loss["interval"][1] < 0
    assert [line["step"] for line in tuned.metrics] == [1, 2, 3, 4, 4] and "chosen_step" not in verdict


def test_the_row_that_improved_most_has_its_own_scores_and_both_answers(tuned, settings):
    shown = tuned.verdict["improved"][0]
    row = HELD_OUT[int(shown["origin"].split()[-1]) - 1]
    expected = [own_loss(folder, row) for folder in (settings["model"], tuned.output_dir)]
    assert [shown["baseline"], shown["candidate"]] == pytest.approx(expected, rel=1e-4)
    assert row["prompt"] in shown["prompt"] and shown["reference"] == row["completion"]
    for folder, answer in ((settings["model"], "baseline_answer"), (tuned.output_dir, "candidate_answer")):
        (line,) = truetune.generate(model=folder, data=[{"prompt": row["prompt"]}], max_completion_length=32)
        assert shown[answer].removesuffix("…") == line["completion"]


def test_the_kl_is_that_of_the_two_models_distributions(tuned, settings):
    divergences = []
    for prompt in PROMPTS:
        ours, theirs = (answer_log_probs(at, *prompt[:2])[0].exp() for at in (settings["model"], tuned.output_dir))
        top = ours.topk(32).indices
        ours, theirs = (torch.cat([p.gather(1, top), 1 - p.gather(1, top).sum(1, True)], 1) for p in (ours, theirs))
        divergences += (ours * (ours / theirs).log()).sum(1).tolist()
    assert tuned.verdict["general"]["kl"] == pytest.approx(sum(divergences) / len(divergences), rel=1e-3)


def test_near_copies_are_scored_apart(tuned):
    copies = tuned.verdict["near_copies"]
    assert [origin.split()[-1] for origin in copies["origins"]] == ["14", "15"]
    assert (copies["metrics"]["loss"]["rows"], copies["others"]["loss"]["rows"], copies["complete"]) == (2, 13, True)


def test_the_report_and_the_page_show_it(tuned, settings):
    other = truetune.train(**settings | {"output_dir": tuned.output_dir.with_name("slow"), "learning_rate": 1e-4})
    runs = Runs(Folders(tuned.output_dir.parents[1]))
    report = (tuned.output_dir / "report.html").read_text()
    for html in (report, run_views.headline(runs.named("tuned"), runs.folders)):
        assert "Better than the starting model in loss, on 15 held-out rows." in html
        assert "Improved: loss from" in html and "&lt;script&gt;" in html and "<script" not in html
    compared = verdicts.of_runs([runs.named("slow"), runs.named("tuned")], runs.folders)
    assert "slow: Worse than tuned in loss" in compared and f"to {other.eval['eval_loss']:.4g}" in compared


def test_a_resumed_run_gets_the_same_verdict_from_moved_files_and_one_model(tuned, settings, tmp_path, monkeypatch):
    def stop_at_the_second_step(loop, source_ended):
        loop.interrupted = lambda: loop.progress.step == 2
        after_step(loop, source_ended)

    after_step = Loop._after_step
    settings = settings | {"output_dir": tmp_path / "run"}
    with monkeypatch.context() as patch, pytest.raises(truetune.Interrupted):
        patch.setattr(Loop, "_after_step", stop_at_the_second_step)
        truetune.train(**settings)
    assert not (tmp_path / "run" / "verdict.json").exists()
    shutil.copytree(tmp_path / "run", tmp_path / "older", ignore=shutil.ignore_patterns("scores"))
    assert_same_verdict(truetune.train(**settings | {"output_dir": tmp_path / "older"}).verdict, tuned.verdict)

    built = []
    build_engine = trainer.build_engine
    monkeypatch.setattr(trainer, "build_engine", lambda *given: built.append(1) or build_engine(*given))
    monkeypatch.setattr("truetune.training.frozen.model.build_engine", None)
    monkeypatch.setattr(run_verdict.RunVerdict, "_measure_start", None)
    moved = truetune.train(**settings | {"eval_data": shutil.copy(settings["eval_data"], tmp_path / "moved.jsonl")})
    assert_same_verdict(moved.verdict, tuned.verdict)
    assert built == [1]


def test_a_checkpoint_that_the_rows_chose_is_the_one_judged(settings, tmp_path, capsys):
    overtrained = {"data": TRAINING[:2], "max_steps": 12, "eval_steps": 2, "learning_rate": 0.1, "output_dir": tmp_path}
    result = truetune.train(**settings | overtrained, load_best_model_at_end=True, lr_scheduler_type="constant")
    assert result.verdict["chosen_step"] == result.eval["step"] < 12
    assert result.verdict["metrics"]["loss"]["candidate"] == pytest.approx(result.eval["eval_loss"])
    assert "was chosen on these same rows" in capsys.readouterr().err


def test_with_no_time_it_writes_no_answers_and_says_so(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(assessing.TimeLimit, "is_over", lambda _: True)
    verdict = truetune.train(**settings | {"output_dir": tmp_path, "max_steps": 1}).verdict
    assert verdict["general"]["answered"] == 0 and verdict["general"]["kl"] > 0
    assert verdict["near_copies"]["training_rows"] == 12  # those of its one step
    said = capsys.readouterr().err
    assert "forgot" not in verdict["general"] and "Forgetting is not settled" in said and "unanswered" in said


def test_with_no_held_out_rows_it_says_how_to_get_one(settings, tmp_path, capsys):
    assert main(["train", "--model", settings["model"], "--data", settings["data"], "--output_dir", str(tmp_path)]) == 0
    assert "--eval_fraction" in capsys.readouterr().out
    assert not (tmp_path / "verdict.json").exists() and "48 kept of 48" in (tmp_path / "report.html").read_text()
    with pytest.raises(truetune.InputError, match="held no rows out"):
        truetune.compare(tmp_path)
    verdict = truetune.compare(tmp_path, data=settings["eval_data"])
    assert (verdict["rows"], verdict["near_copies"]["rows"]) == (15, 2)


def test_compare_gives_a_runs_verdict_again(tuned, settings, capsys):
    assert main(["compare", str(tuned.output_dir), "--json"]) == 0
    assert_same_verdict(json.loads(capsys.readouterr().out), tuned.verdict)
    assert main(["compare", str(tuned.output_dir), settings["model"], "--data", settings["eval_data"]]) == 0
    said = capsys.readouterr().out
    assert "Verdict: worse than the baseline in loss, on 15 held-out rows" in said and "Got worse: loss from" in said


def test_compare_names_training_rows_as_such(tuned, settings, capsys):
    assert main(["compare", str(tuned.output_dir), "--data", settings["data"], "--eval_max_batches", "1"]) == 0
    (headline,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Verdict:")]
    assert "training rows" in headline and "held-out" not in headline


@pytest.mark.parametrize(
    ("more", "leading"),
    [
        ({"data": pair_rows(32), "lora_r": 4}, "loss"),
        ({"data": pair_rows(32), "objective": "reward"}, "loss"),
        ({"data": [row | {"label": at % 2 == 0} for at, row in enumerate(TRAINING[:32])]}, "loss"),
        ({"data": [{"text": row["completion"]} for row in TRAINING], "max_length": 16, "from_scratch": True}, "loss"),
        ({"data": TRAINING[:16], "reward_funcs": "regex:e", "max_completion_length": 8, "max_steps": 1}, "reward"),
        ({"data": [{"text": row["prompt"], "label": "ab"[at % 2]} for at, row in enumerate(TRAINING)]}, "accuracy"),
    ],
    ids=["dpo", "reward", "kto", "pretrain", "grpo", "classify"],
)
def test_each_objective_gets_a_verdict_that_compare_repeats(settings, tmp_path, more, leading):
    result = truetune.train(**settings | {"eval_data": None, "eval_fraction": 8, "output_dir": tmp_path} | more)
    kept = result.verdict["metrics"][leading]
    assert result.verdict["metric"] == leading and kept["candidate"] == pytest.approx(result.eval[f"eval_{leading}"])
    again = truetune.compare(tmp_path)["metrics"][leading]
    assert (again["baseline"], again["candidate"]) == pytest.approx((kept["baseline"], kept["candidate"]), rel=1e-4)
    if result.settings.objective == "classify":
        assert "<th>taken for b</th>" in (tmp_path / "report.html").read_text()
    if result.settings.objective == "dpo":
        assert kept["baseline"] == pytest.approx(math.log(2))
        assert result.verdict["metrics"]["accuracy"]["baseline"] == 0.5


def test_losses_under_two_tokenizers_are_per_token_of_the_baselines(settings, tmp_path):
    finer = save_model(tmp_path / "finer")
    vocabulary = json.loads((tmp_path / "finer" / "tokenizer.json").read_text())
    vocabulary["model"]["merges"] = []
    vocabulary["model"]["vocab"] = {token: at for token, at in vocabulary["model"]["vocab"].items() if at < 259}
    (tmp_path / "finer" / "tokenizer.json").write_text(json.dumps(vocabulary))
    ours, theirs = (truetune.evaluate(model=model, data=TRAINING[:8]) for model in (settings["model"], finer))
    verdict = truetune.compare(settings["model"], finer, data=TRAINING[:8])
    in_our_tokens = theirs["eval_loss"] * theirs["eval_tokens"] / ours["eval_tokens"]
    assert verdict["metrics"]["loss"]["candidate"] == pytest.approx(in_our_tokens) and verdict["verdict"] == "worse"
    assert "kl" not in verdict["general"]


class Parrots(BaseHTTPRequestHandler):
    """Serves two models: one repeats the question, and one says nothing."""

    def do_GET(self):
        self.reply({"data": [{"id": "parrot"}, {"id": "mute"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        content = body["messages"][-1]["content"] if body["model"] == "parrot" else ""
        self.reply({"choices": [{"message": {"content": content}, "finish_reason": "stop"}]})

    def reply(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


def test_endpoints_are_compared_by_their_answers(tuned):
    rows = [{"prompt": f"word {at}", "completion": f"word {at % 8}"} for at in range(16)]
    with ThreadingHTTPServer(("127.0.0.1", 0), Parrots) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        with pytest.raises(truetune.InputError, match="serves several models: parrot, mute"):
            truetune.compare(url, url, data=rows)
        with pytest.raises(truetune.InputError, match=r"has no model parot\. It has parrot, mute"):
            truetune.compare(url, url, data=rows, baseline_name="parot", candidate_name="mute")
        verdict = truetune.compare(url, url, data=rows, baseline_name="parrot", candidate_name="mute")
        mixed = truetune.compare(tuned.output_dir, url, data=rows, candidate_name="parrot", max_completion_length=4)
        server.shutdown()
    reward = verdict["metrics"]["reward"]
    assert (reward["baseline"], reward["candidate"], verdict["verdict"]) == (0.5, 0, "worse")
    assert {answer["kind"] for answer in verdict["general"]["collapsed"]} == {"empty"} and verdict["general"]["forgot"]
    assert (mixed["rows"], list(mixed["metrics"]), mixed["verdict"]) == (16, ["reward"], "better")
    assert mixed["improved"][0]["candidate_answer"] == "word 0"


def test_a_mistyped_candidate_is_found_before_the_baseline_is_scored(tuned, monkeypatch):
    monkeypatch.setattr("truetune.training.dispatch.run_assessment", None)
    with pytest.raises(truetune.InputError, match="tunned"):
        truetune.compare(tuned.output_dir, tuned.output_dir.with_name("tunned"))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [([], "Name a run"), (["owner/model"], "is not a run"), (["owner/one", "owner/two"], "Name the rows with --data")],
)
def test_compare_says_what_it_lacks(arguments, said, capsys):
    assert main(["compare", *arguments]) == 2
    assert said in capsys.readouterr().err
