"""report.html and the model card."""

import json
import math
import re
from html.parser import HTMLParser

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from transformers import GenerationMixin

import truetune
from tests.helpers.export_runs import SECRET
from tests.helpers.tiny import CHATML, pair_rows, save_model, step_lines
from truetune.config import build_config
from truetune.notices import Notice
from truetune.reporting.card import write_card
from truetune.reporting.charts import line_chart, ticks
from truetune.reporting.report import write_report
from truetune.runs.folder import METRICS, SAMPLES, RunFolder
from truetune.runs.state import RunState

pytest_plugins = ["tests.helpers.export_runs"]

MARKUP = '"></svg></td><script>alert(1)</script><img src=x>&amp;'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def lines(self):
        drawn = [attributes["points"] for tag, attributes in self.tags if tag == "polyline"]
        return [[tuple(map(float, point.split(","))) for point in points.split()] for points in drawn]


def made_up_run(path, state=None, **settings):
    folder = RunFolder(path)
    folder.write_config(build_config(**{"model": "owner/base", "objective": "sft"} | settings))
    folder.write_state(state or RunState())
    return folder


def test_a_run_leaves_a_report_that_loads_nothing_else(talker):
    text = (talker / "report.html").read_text()
    page = Page(text)
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & set(attributes)]
    assert not re.search(r"url\(|@import", text)
    assert {"finished", "learning_rate", "0.02", "60 of 60", "evaluation"} <= set(page.texts)
    assert {value for _, value in RunFolder(talker).state().summary} <= set(page.texts)
    assert any(SECRET in text for text in page.texts)
    heights, losses = [y for _, y in page.lines()[0]], [line["loss"] for line in step_lines(talker)]
    scale = (heights[-1] - heights[0]) / (losses[-1] - losses[0])
    assert scale < 0 and heights == pytest.approx([heights[0] + scale * (loss - losses[0]) for loss in losses], abs=0.2)


def test_text_stays_text(tmp_path):
    state = RunState("failed", 2, Notice("error", MARKUP), [(MARKUP, MARKUP)], [Notice("any", MARKUP)])
    folder = made_up_run(tmp_path, state, run_name=MARKUP, model=MARKUP)
    folder.write_lines(SAMPLES, [{"step": step, "prompt": MARKUP, "answer": f"{MARKUP}\ud800"} for step in (1, 2)])
    folder.write_lines(
        METRICS, [{"step": 1, "loss": math.nan, MARKUP: 1}, {"step": 2, "loss": 2, "grad_norm": math.inf}]
    )
    write_report(folder)
    page = Page((tmp_path / "report.html").read_text())
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert page.texts.count(MARKUP) == 9


def test_a_run_with_no_steps_has_a_report_and_a_card(tmp_path):
    folder = made_up_run(tmp_path)
    write_report(folder)
    write_card(folder)
    assert "<svg" not in (tmp_path / "report.html").read_text()
    assert "## Results" not in (tmp_path / "README.md").read_text()


def test_a_long_curve_is_averaged_and_says_so():
    chart = line_chart("Loss", {"training": [(step, step % 2) for step in range(1, 40_001)]})
    (line,) = Page(chart).lines()
    assert len(line) == 400 and len({y for _, y in line}) == 1 and "means of 100 steps" in chart


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=4))
def test_every_point_lies_inside_its_chart(values):
    assert 2 <= len(ticks(min(values), max(values))) <= 8
    (line,) = Page(line_chart("Loss", {"a": list(enumerate(values))}, width=480, height=220)).lines()
    assert all(0 < x < 480 and 0 < y < 220 for x, y in line)


def test_the_card_has_the_numbers_and_choices_that_shaped_the_result_and_no_text(tmp_path):
    given = {"objective": "simpo", "simpo_gamma": 0.7, "shuffle": False, "load_in_4bit": False, "save_steps": 5}
    write_card(made_up_run(tmp_path, system_prompt="payroll", tokenizer="/srv/payroll", **given))
    card = (tmp_path / "README.md").read_text()
    rows = dict(re.findall(r"^\| (\w+) \| (.+) \|$", card, re.MULTILINE))
    assert rows == {"setting": "value", "objective": "simpo", "simpo_gamma": "0.7", "shuffle": "false"}


def test_the_card_names_hub_sources_and_no_local_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "payroll").mkdir()
    local = ["payroll/megatron", "payroll", "elsewhere/payroll.jsonl", "/srv/payroll/x", "payroll*"]
    write_card(made_up_run(tmp_path, data=["owner/rows", *local]))
    card = ModelCard((tmp_path / "README.md").read_text())
    assert (card.data.base_model, card.data.datasets) == ("owner/base", ["owner/rows"])
    write_card(made_up_run(tmp_path, model="payroll", data=local))
    assert "payroll" not in (tmp_path / "README.md").read_text()


def test_the_card_loads_a_bf16_base_in_the_precision_of_its_adapter_s_run(tmp_path, monkeypatch):
    base = save_model(tmp_path / "base", dtype="bfloat16")
    truetune.train(model=base, data=pair_rows(2), lora_r=2, precision="fp32", output_dir=tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    example = re.search("```python\n(.*?)generate = ", (tmp_path / "run/README.md").read_text(), re.DOTALL)[1]
    exec(example, names := {})
    assert "bfloat16" in (tmp_path / "base/config.json").read_text() and str(names["model"].dtype) == "torch.float32"


def test_a_continued_adapter_s_card_names_its_hub_base(tmp_path):
    folder = made_up_run(tmp_path / "second", model=str(tmp_path / "first"))
    for base, named in (("owner/base", "owner/base"), (str(tmp_path / "payroll"), None)):
        (folder.path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
        write_card(folder)
        card = ModelCard((folder.path / "README.md").read_text())
        assert card.data.base_model == named and "payroll" not in card.content
        assert ("an earlier run" in card.text) == bool(named)


@pytest.mark.parametrize(
    "template", [CHATML, [{"name": "default", "template": CHATML}], None], ids=["one", "named", "none"]
)
def test_the_cards_example_is_a_chat_where_the_template_is_in_the_tokenizer_s_config(tmp_path, template):
    folder = made_up_run(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    write_card(folder)
    assert ("'role': 'user'" in (tmp_path / "README.md").read_text()) == (template is not None)


@pytest.mark.parametrize("method", [{}, {"lora_r": 2}, {"lora_r": 2, "load_in_4bit": True}])
def test_the_cards_example_runs_and_is_prompted_as_in_training(tmp_path_factory, tmp_path, monkeypatch, capsys, method):
    if "load_in_4bit" in method:
        pytest.importorskip("bitsandbytes")
    system_prompt = "Be brief.\n```\n# It's <b>text</b>"
    model = save_model(tmp_path_factory.mktemp("model"), hidden_size=64, intermediate_size=64)  # whole 4-bit blocks
    given = {"model": model, "data": [{"prompt": "Hello", "completion": "Hi"}], "system_prompt": system_prompt}
    given |= {"chat_template": "{{ mood }}" + CHATML, "chat_template_kwargs": {"mood": "calm"}}
    truetune.train(output_dir=tmp_path, **given, **method)
    ((trained,),) = (record["sequences"] for record in truetune.inspect(**given).records())

    card = (tmp_path / "README.md").read_text()
    blocks = {token.info: token.content for token in MarkdownIt().parse(card) if token.type == "fence"}
    assert blocks["text"] == f"{system_prompt}\n" and json.loads(blocks["json"]) == {"mood": "calm"}
    prompts, generate = [], GenerationMixin.generate
    monkeypatch.setattr(
        GenerationMixin, "generate", lambda *a, **k: prompts.append(k["input_ids"]) or generate(*a, **k)
    )
    monkeypatch.chdir(tmp_path)
    exec(blocks["python"], names := {})
    assert "'role': 'assistant'" in capsys.readouterr().out
    assert prompts[0][0].tolist() == trained["input_ids"][: trained["trained"].index(1)]
    assert getattr(names["generate"].model, "is_loaded_in_4bit", False) == ("load_in_4bit" in method)


@pytest.mark.parametrize("lora_r", [None, 2])
def test_a_reward_models_card_gives_its_score(tiny_llama, tmp_path, monkeypatch, capsys, lora_r):
    hello = [{"prompt": "Hello", "chosen": "Hello!", "rejected": "No"}]
    settings = {"objective": "reward", "lora_r": lora_r, "lr": 0.01, "precision": "fp32"}
    result = truetune.train(model=tiny_llama, data=pair_rows(2), eval_data=hello, output_dir=tmp_path, **settings)
    monkeypatch.chdir(tmp_path)
    card = (tmp_path / "README.md").read_text()
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert float(capsys.readouterr().out) == pytest.approx(result.eval["eval_reward_chosen"], abs=1e-4)
    assert ModelCard(card).data.pipeline_tag == "text-classification"


def test_a_rollout_stays_text(tmp_path):
    folder = made_up_run(tmp_path)
    line = {"step": 1, "row": 1, "prompt": MARKUP, "completion": MARKUP, "finished": True, "rewards": {MARKUP: 1}}
    folder.write_lines("rollouts.jsonl", [line | {"reward": reward} for reward in (1, None, 0)])
    write_report(folder)
    page = Page((tmp_path / "report.html").read_text())
    assert page.texts.count(MARKUP) == 4 and not {"script", "img"} & {tag for tag, _ in page.tags}


def test_a_run_with_no_update_says_so_and_shows_its_reward_in_place_of_its_loss(tmp_path):
    folder = made_up_run(tmp_path, RunState("finished", 2))
    for norm in (0.0, 0.5):
        folder.write_lines(
            METRICS, [{"step": step, "loss": 0, "reward": 1, "grad_norm": norm * step} for step in (0, 1)]
        )
        write_report(folder)
        text = (tmp_path / "report.html").read_text()
        assert ("Nothing was learned" in text) == (norm == 0)
        assert "last reward" in text and "last loss" not in text


def test_named_evaluation_sets_share_a_metric_s_chart(tmp_path):
    folder = made_up_run(tmp_path)
    sets = {"eval_a_loss": 1, "eval_a_examples": 4, "eval_a_b_loss": 3, "eval_a_b_examples": 4}
    folder.write_lines(METRICS, [{"step": 1, "loss": 2}, {"step": 1, "eval_loss": 2, "eval_examples": 8} | sets])
    write_report(folder)
    page = Page((tmp_path / "report.html").read_text())
    assert [tag for tag, _ in page.tags].count("svg") == 1
    assert {"training", "evaluation", "evaluation: a", "evaluation: a_b"} <= set(page.texts)
