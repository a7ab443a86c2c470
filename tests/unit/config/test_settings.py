import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.flags import settings_from_flags
from truetune import InputError
from truetune.config import Source, defaults, manual
from truetune.config.build import to_command
from truetune.settings import build_settings, dump_settings

ROOT = Path(__file__).parents[3]


def flags(text):
    return settings_from_flags(shlex.split(text))


@pytest.mark.parametrize("text", ["--lora_r 8", "--lora-r 8", "--lora_r=8", "lora_r=8", "--lora_r 4 --lora_rank 8"])
def test_every_spelling_of_a_flag(text):
    assert flags(text) == build_settings(lora_r=8)


def test_lists_mappings_and_switches():
    found = flags("--base_model m --data 3 a 1 b.jsonl seed=1 --bf16 --no-shuffle --packing false --columns text=body")
    assert found.data == (Source("a", 3.0), Source("b.jsonl", 1.0))
    assert (found.model, found.seed, found.precision, found.shuffle, found.packing) == ("m", 1, "bf16", False, False)
    assert found.columns == {"text": "body"}


@pytest.mark.parametrize("text", ["--", "-h", "-x", "--seed", "seed=1", "a b", "100%", "run.yaml"])
def test_a_value_may_look_like_anything(text):
    settings = build_settings(model=text, sample_prompts=[text, text])
    assert settings_from_flags(shlex.split(to_command(settings.to_config()))[2:]) == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--seed", "--seed needs a value"),
        ("--model --seed 1", "--model needs a value"),
        ("--model my model", "Unexpected 'model'"),
        ("a.yaml b.yaml", "Unexpected 'b.yaml'"),
        ("-x", "Unexpected '-x'"),
        ("--learning 1", "Unknown setting 'learning'"),
        ("--lr -1e-5", "greater than"),
        ("--shuffle=maybe", "valid boolean"),
    ],
)
def test_a_bad_flag_is_refused_with_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        flags(text)


def test_anchors_and_merge_keys(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "<<: {seed: 1, output_dir: 1.10}\nseed: 2\nsample_prompts: [<<]\n"
        "data: [&a {path: a, split: no}, &b {<<: *a, path: b}]\neval_data: [{<<: *b, split: test}]"
    )
    found = build_settings(tmp_path / "run.yaml")
    assert (found.seed, found.output_dir, found.sample_prompts) == (2, "1.10", ("<<",))
    assert found.data + found.eval_data == (Source("a", split="no"), Source("b", split="no"), Source("b", split="test"))


def test_a_file_in_a_legacy_encoding_is_refused_at_its_line(tmp_path):
    (tmp_path / "run.yaml").write_bytes("seed: 1\nmodel: café\n".encode("cp1252"))
    with pytest.raises(InputError, match="line 2: not UTF-8"):
        build_settings(tmp_path / "run.yaml")


def test_flags_override_the_file(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text("model_id: m\nlearning_rate: 1e-5\nbf16: yes\nper_device_train_batch_size: 2\noutput_dir: 1.10\n")
    found = flags(f"{file} --fp16 --batch_size 3")
    assert found == build_settings(model="m", lr=1e-5, precision="fp16", batch_size=3, output_dir="1.10")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "run.yaml").write_bytes("# é\r\nmodel: m\r\nseed: 010\r\n\x1a".encode(encoding))
    assert build_settings(tmp_path / "run.yaml") == build_settings(model="m", seed=10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "Did you mean learning_rate"),
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("model: a\nbase_model: b", "both set model"),
        ("bf16: true\nfp16: true", "both set precision"),
        ("model: [a", "line 1"),
        ("```yaml\nseed: 1\n```", "Remove the ``` lines"),
        ("data:\n\t- a", "line 2: .* not with tabs"),
        ("model:\xa0a\nseed: 1", "non-breaking spaces"),
        ("- model", "key: value"),
        ("batch_size: 0", "batch_size should be greater than 0"),
        ("batch_size: true", "batch_size should be a valid integer"),
        ("learning_rate: nan", "finite"),
        ("objective: ppo", "'dpo'"),
        ("lora_alpha: 8", "no effect without lora_r"),
        ("hub_token: abc", "HF_TOKEN"),
        ("format_version: 2", "Upgrade"),
        ("data: [{path: a, wieght: 2}]", "no key 'wieght'"),
        ("data: &a [x, *a]", "alias"),
        ("model: !!python/object/apply:os.getcwd []", "line 1"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        build_settings(tmp_path / "run.yaml")


words = st.text(min_size=1).filter(str.strip)


@given(
    model=words,
    sample_prompts=st.lists(words, max_size=3),
    learning_rate=st.floats(0, 10),
    model_config=st.dictionaries(st.sampled_from("ab"), st.integers() | st.booleans() | st.floats(0, 1), min_size=1),
)
def test_settings_survive_a_file_and_a_command(tmp_path_factory, **values):
    settings, file = build_settings(**values), tmp_path_factory.getbasetemp() / "round-trip.yaml"
    file.write_text(dump_settings(settings), encoding="utf-8")
    assert build_settings(file) == settings
    assert settings_from_flags(shlex.split(to_command(settings.to_config()))[2:]) == settings


@given(st.text("modelsd: -[]{}&*!\n\t\"'#1.,", max_size=40))
def test_any_text_gives_settings_or_an_input_error(tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "any.yaml"
    file.write_text(f"seed: 7\ndata:{text}")
    try:
        assert build_settings(file).seed == 7
    except InputError as error:
        assert "any.yaml" in str(error)


def test_batch_size_from_hugging_faces_names():
    given = build_settings(per_device_train_batch_size=4, gradient_accumulation_steps=3)
    assert defaults.for_objective(given.to_config(), "sft", data_ranks=2).training.batch_size == 24


@pytest.mark.parametrize(
    ("settings", "optim"),
    [({"batch_size": 12}, "muon"), ({"batch_size": 11}, "adamw"), ({"from_scratch": False}, "adamw")],
)
def test_muon_is_the_default_from_scratch_where_a_step_repays_it(settings, optim):
    given = build_settings(**{"from_scratch": True, "max_length": 1024} | settings)
    assert defaults.for_objective(given.to_config(), "pretrain", width=768).training.optim == optim


def test_a_preference_setting_on_other_data_is_refused():
    with pytest.raises(InputError, match="objective is sft"):
        defaults.for_objective(build_settings(beta=0.2).to_config(), "sft")


def test_help_and_mistakes_import_no_ml_library():
    script = (
        "import sys; from truetune.cli.main import COMMANDS, main\n"
        "assert {main([name, '--help']) for name in ('help', *COMMANDS)} == {0}\n"
        "assert {main(command.split()) for command in ('train --lora_rr 4', 'inspect x=1')} == {2}\n"
        "assert not {'torch', 'transformers', 'numpy'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "--micro_batch_tokens" in done.stdout
    assert "Did you mean lora_r?" in done.stderr


def test_the_settings_page_is_current():
    """`python -m truetune.config.manual` writes it."""
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == manual.markdown() + "\n"


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_every_recipe_parses(recipe):
    assert build_settings(recipe).model


def test_an_override_replaces_the_files_other_way_of_saying_it():
    base = build_settings(bf16=True, max_steps=9, eval_fraction=0.1)
    found = build_settings(base, bf16=False, num_train_epochs=0, eval_data="x")
    assert (found.precision, found.trains, found.eval_fraction) == ("fp32", False, 0)
    assert build_settings(base, bf16=True) == base


def test_one_mapping_used_twice_survives_a_file(tmp_path):
    columns = {"text": "body"}
    settings = build_settings(data={"path": "a", "columns": columns}, eval_data={"path": "b", "columns": columns})
    (tmp_path / "twice.yaml").write_text(dump_settings(settings))
    assert build_settings(tmp_path / "twice.yaml") == settings


def test_the_same_command_gets_the_folder_that_earlier_releases_gave_it():
    given = build_settings(model="a/b", data="c/d", lora_r=4, load_in_4bit=False, lr=1e-4)
    assert Path(defaults.default_output_dir(given.to_config())) == Path("runs/b-d-9570ee")
