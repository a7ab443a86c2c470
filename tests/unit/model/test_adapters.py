"""Adapters and quantised bases. Results are read back by plain peft and transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

import truetune
from scripts import sweep_architectures as sweep
from tests.helpers.architectures import save_family
from tests.helpers.notices import said_notices
from tests.helpers.oracle import ONE_SGD_STEP, dpo_loss, load, sequences, sft_loss
from tests.helpers.tiny import make_tokenizer, pair_rows, save_model, sft_rows, step_lines, write_jsonl
from truetune.config import RunConfig, combinations
from truetune.core.batch import build_batch
from truetune.errors import InputError
from truetune.model.loading import count_parameters, load_model, make_trainable, skeleton
from truetune.model.quantization import import_bitsandbytes
from truetune.runs.facts import facts_of
from truetune.runs.models.reading import read_spec

QUICK = {"precision": "fp32", "max_steps": 2, "learning_rate": 2e-2, "lr_scheduler_type": "constant"}
TOKENS = torch.arange(0, 384, 13)[None]


def opened(model, vocabulary=384, markers=(), **given):
    config = RunConfig.of(**{"model": str(model), "precision": "fp32"} | given)
    spec = read_spec(config)
    combinations.check(config, facts_of(spec, config))
    return load_model(spec, config, torch.device("cpu"), vocabulary, markers).eval()


def by_peft(run, **options):
    return AutoPeftModelForCausalLM.from_pretrained(run, attn_implementation="eager", **options).eval()


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", sft_rows(4))


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("models")
    families = {family: save_family(folder / family, family)[0] for family in ("mixtral", "glm4_moe_lite", "qwen3_5")}
    return families | {
        "llama": tiny_llama,
        "gpt2": save_model(folder / "gpt2", "gpt2"),
        "untied": save_model(folder / "untied", "phi", tie_word_embeddings=False),
        "wide": save_model(folder / "wide", hidden_size=64),
    }


@pytest.fixture(scope="module")
def sft(tiny_llama, rows, tmp_path_factory):
    run = tmp_path_factory.mktemp("sft")
    adapter = {"lora_r": 4, "lora_alpha": 12, "lora_target_modules": ["q_proj", "down_proj"], "modules_to_save": "norm"}
    truetune.train(model=tiny_llama, data=rows, output_dir=run, new_tokens=["river hill"], **adapter, **QUICK)
    return str(run)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("llama", {"use_rslora": True, "new_tokens": ["sings"], "lora_target_modules": ["v_proj", "embed_tokens"]}),
        ("gpt2", {"modules_to_save": ["wte", "ln_f"]}),
        ("untied", {"new_tokens": ["river hill", " the"]}),
        ("mixtral", {"lora_dropout": 0.1}),
        ("glm4_moe_lite", {"lora_target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("qwen3_5", {}),
    ],
)
def test_peft_loads_the_model_that_was_trained(name, settings, models, rows, tmp_path):
    data = {"data": rows, "eval_data": rows}
    result = truetune.train(model=models[name], **data, output_dir=tmp_path, lora_r=2, **QUICK, **settings)
    loss = sft_loss(by_peft(tmp_path), sequences(str(tmp_path), rows)).item()
    assert result.eval["eval_loss"] == pytest.approx(loss, rel=2e-5) and loss < step_lines(tmp_path)[0]["loss"] - 0.05
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert all(weight.any() for weight in saved.values()) and not any("visual" in key for key in saved)
    assert any(".experts." in key for key in saved) == (name in ("mixtral", "glm4_moe_lite"))


@pytest.mark.parametrize("name", ["llama", "untied"])
def test_the_gradients_of_token_rows_are_pefts(name, models, rows, tmp_path):
    settings = {"model": models[name], "data": rows, "lora_r": 2, "new_tokens": [" the", " red"], **ONE_SGD_STEP}
    truetune.train(output_dir=tmp_path / "before", **settings | {"learning_rate": 0})
    with said_notices() as notices:
        truetune.train(output_dir=tmp_path / "after", **settings)
    before, after = by_peft(tmp_path / "before", is_trainable=True), by_peft(tmp_path / "after")
    sft_loss(before, sequences(str(tmp_path / "after"), rows)).backward()
    assert sum("tokens_delta" in key for key in trained(before)) == (1 if name == "llama" else 2)
    for key, parameter in trained(before).items():
        torch.testing.assert_close(parameter - after.get_parameter(key), parameter.grad, rtol=1e-3, atol=1e-5)
    assert not any("fast path" in notice for notice in notices)


@pytest.mark.parametrize("name", ["llama", "untied"])
def test_logits_with_token_rows_are_pefts_and_copy_no_table(name, models, monkeypatch):
    def logits_and_gradients(**more):
        model = truetune.Trainer(model=models[name], lora_r=2, new_tokens=" the", precision="fp32", **more).model
        deltas = [weight for key, weight in trained(model).items() if "tokens_delta" in key]
        for delta in deltas:
            delta.data += 0.5
        if not more:
            monkeypatch.setattr("peft.tuners.trainable_tokens.layer.TrainableTokensLayer.get_merged_weights", None)
        logits = model(torch.arange(5, 12)[None]).logits
        return logits, torch.autograd.grad(logits.square().sum(), deltas, materialize_grads=True)

    torch.testing.assert_close(logits_and_gradients(fast_paths=False), logits_and_gradients(), rtol=1e-4, atol=1e-4)


def test_token_rows_are_distilled_as_by_pefts_head(tmp_path):
    student, teacher = save_model(tmp_path / "base", "gemma2", chat=False), save_model(tmp_path / "teacher")
    settings = ONE_SGD_STEP | {"model": student, "tokenizer": teacher, "teacher_model": teacher, "data": sft_rows(4)}

    def rows_after(name, **more):
        truetune.train(**settings | more, lora_r=2, output_dir=tmp_path / name)
        saved = load_file(tmp_path / name / "adapter_model.safetensors")
        return next(weight for key, weight in saved.items() if "tokens_delta" in key)

    start, expected = rows_after("start", learning_rate=0), rows_after("plain", fast_paths=False)
    assert (rows_after("fast") - expected).norm() < 1e-4 * (expected - start).norm()


def test_chat_lora_on_a_base_model_learns_to_stop(tmp_path):
    base, run = save_model(tmp_path / "base", chat=False), tmp_path / "run"
    data = write_jsonl(tmp_path / "rows.jsonl", [row | {"completion": "red"} for row in sft_rows(4)])
    truetune.train(model=base, data=data, output_dir=run, chat_template="chatml", lora_r=4, **QUICK | {"max_steps": 20})
    tokenizer, model = AutoTokenizer.from_pretrained(run), by_peft(run)
    moved = (model.get_output_embeddings().weight != load(base).get_output_embeddings().weight).any(1)
    assert tokenizer.convert_ids_to_tokens(moved.nonzero()[:, 0]) == ["<|im_start|>", "<|im_end|>"]
    chat = [{"role": "user", "content": sft_rows(1)[0]["prompt"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, generation_config=GenerationConfig.from_pretrained(run), max_new_tokens=9)
    assert tokenizer.decode(answer[0, prompt.input_ids.shape[1] :]) == "red<|im_end|>"


def test_only_markers_that_a_chat_model_has_not_learned_are_trained(tiny_llama, tmp_path):
    assert opened(tiny_llama, markers=(1, 2), lora_r=2).peft_config["default"].trainable_token_indices is None
    model = load(save_model(tmp_path))
    model.get_input_embeddings().weight.data[1] = 0
    model.save_pretrained(tmp_path)
    config = opened(tmp_path, markers=(1, 2), lora_r=2).peft_config["default"]
    assert config.trainable_token_indices == {"model.embed_tokens": [1]}


def test_initial_values_depend_on_the_seed_and_the_name_alone(tiny_llama):
    name = "base_model.model.model.layers.1.self_attn.v_proj.lora_A.default.weight"
    config = RunConfig.of(model=tiny_llama, lora_r=4, lora_target_modules=("v_proj",), precision="bf16")
    spec = read_spec(config)
    without_weights = make_trainable(skeleton(spec, torch.bfloat16), spec, config, 384)
    values = opened(tiny_llama, lora_r=4).get_parameter(name)
    assert torch.equal(values, without_weights.get_parameter(name))
    assert not torch.equal(values, opened(tiny_llama, lora_r=4, seed=1).get_parameter(name))
    assert not torch.equal(values, without_weights.get_parameter(name.replace(".1.", ".0.")))


def test_trained_weights_are_fp32_on_a_bf16_base(models):
    settings = RunConfig.of(model=models["gpt2"], precision="bf16", lora_r=2, use_dora=True, modules_to_save=("wte",))
    scorer = sweep.open_scorer(settings)
    kinds = {(parameter.requires_grad, parameter.dtype) for parameter in scorer.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)} and scorer.packing.packed


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"lora_target_modules": ("q_proj", "vproj")}, "no layer named 'vproj'.*Did you mean v_proj"),
        ("llama", {"lora_target_modules": ("self_attn",)}, "no layer named 'self_attn'"),
        ("llama", {"modules_to_save": ("head",)}, "no module named 'head'"),
        ("mixtral", {"lora_target_modules": ("up_proj",)}, "Name both"),
        ("mixtral", {"use_dora": True, "lora_target_modules": ("down_proj",)}, "has no DoRA for them"),
        ("llama", {"load_in_4bit": True, "lora_r": None, "trainable_layers": 1}, "cannot be trained"),
        ("llama", {"router_bias_update_rate": 0.1, "lora_r": None}, "no effect without routers that have a bias"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(name, settings, message, models):
    with pytest.raises(InputError, match=message):
        opened(models[name], **{"lora_r": 2} | settings)


def test_dpo_from_an_sft_adapter_refers_to_it_and_contains_it(sft, tmp_path):
    pairs, run = write_jsonl(tmp_path / "pairs.jsonl", pair_rows(3)), tmp_path / "run"
    quick = QUICK | {"learning_rate": 1e-3}
    result = truetune.train(model=sft, data=pairs, eval_data=pairs, output_dir=run, lora_r=8, **quick)
    assert step_lines(run)[0]["loss"] == pytest.approx(math.log(2))
    expected = dpo_loss(by_peft(run), by_peft(sft), sequences(sft, pairs)).item()
    assert result.eval["eval_loss"] == pytest.approx(expected, rel=1e-4) and 0.5 < expected < 0.69
    config, used = json.loads((run / "adapter_config.json").read_text()), result.settings
    assert (config["r"], config["lora_alpha"]) == (used.lora_r, used.lora_alpha) == (8, 24)
    assert config["target_modules"] == list(used.lora_target_modules) == ["down_proj", "q_proj"]


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_r": 4},
        {"lora_r": 7, "lora_alpha": 1.0, "use_rslora": True},
        {"lora_r": 4, "use_dora": True},
        {"lora_r": 4, "lora_target_modules": ("v_proj",), "modules_to_save": ("lm_head",)},
        {},
    ],
)
def test_a_continued_adapter_starts_as_the_earlier_one(sft, settings):
    model = opened(sft, **settings)
    torch.testing.assert_close(model(TOKENS).logits, by_peft(sft)(TOKENS).logits)
    assert any("q_proj" in name for name in trained(model)) != ("lora_target_modules" in settings)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixtral", {"target_modules": ["q_proj", "w2"]}),
        ("llama", {"target_modules": ".*_proj", "use_dora": True, "rank_pattern": {"v_proj": 1}}),
    ],
)
def test_an_adapter_made_by_peft_can_be_widened(name, options, models, tmp_path):
    theirs = get_peft_model(load(models[name]), LoraConfig(task_type="CAUSAL_LM", r=2, **options)).eval()
    for parameter in trained(theirs).values():
        parameter.data += 0.05 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path)
    ours = opened(tmp_path, lora_r=3, use_dora=options.get("use_dora", False))
    torch.testing.assert_close(ours(TOKENS).logits, theirs(TOKENS).logits)


def test_what_cannot_be_continued_exactly_is_refused(sft, rows, tmp_path):
    with pytest.raises(InputError, match="rank 4"):
        truetune.train(model=sft, data=rows, output_dir=tmp_path / "run", lora_r=2)
    weights = load_file(Path(sft, "adapter_model.safetensors"))
    del weights[next(name for name in weights if "lora_B" in name)]
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(Path(sft, "adapter_config.json").read_text())
    with pytest.raises(InputError, match="does not fit"):
        opened(tmp_path, lora_r=4)


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_quantised_run_is_what_bitsandbytes_and_peft_compute(bits, models, rows, tmp_path):
    import_bitsandbytes()
    base, whole = models["wide"], {"modules_to_save": ["layers.0.mlp.up_proj"], bits: True}
    result = truetune.train(model=base, data=rows, eval_data=rows, output_dir=tmp_path, lora_r=2, **whole, **QUICK)
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(**{bits: True}, **options, llm_int8_skip_modules=["lm_head", "layers.0.mlp.up_proj"])
    quantised = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    examples = sequences(base, rows)
    # In training mode, since on a CPU bitsandbytes evaluates with other arithmetic.
    start = sft_loss(quantised.train(), examples).item()
    assert step_lines(tmp_path)[0]["loss"] == pytest.approx(start, rel=1e-5)
    assert start != pytest.approx(sft_loss(load(base), examples).item(), rel=1e-5)
    end = sft_loss(PeftModel.from_pretrained(quantised, tmp_path).train(), examples).item()
    assert result.eval["eval_loss"] == pytest.approx(end, rel=1e-5) and end < start


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_quantised_gradients_survive_an_evaluation(bits, models):
    settings = RunConfig.of(model=models["wide"], precision="fp32", lora_r=2, fast_paths=False, **{bits: True})
    scorer, plain = sweep.open_scorer(settings), opened(models["wide"], lora_r=2)
    assert count_parameters(scorer.model) == count_parameters(plain)
    batch = build_batch(sweep.sample_trees(), scorer.packing)
    with torch.no_grad():
        evaluated = scorer.eval()(batch).log_probs
    found = scorer.train()(batch).log_probs
    torch.testing.assert_close(found, evaluated)

    for name, layer in scorer.model.named_modules():  # the plain model gets the weights that the codes stand for
        if name.endswith("base_layer"):
            plain.get_submodule(name).weight.data = layer(torch.eye(layer.in_features)).T
    paths = [path for tree in sweep.sample_trees() for path in tree.paths]
    (found.sum() + sum(sweep.own_log_probs(plain, path.tokens)[path.targets - 1].sum() for path in paths)).backward()
    for name, parameter in trained(plain).items():
        torch.testing.assert_close(scorer.model.get_parameter(name).grad, parameter.grad, rtol=1e-3, atol=1e-3)


def test_a_checkpoint_stored_in_4_bits_takes_an_adapter_as_it_is(models, tmp_path):
    import_bitsandbytes()
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(models["wide"], quantization_config=config).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    stored, fresh = opened(tmp_path, lora_r=2), opened(models["wide"], lora_r=2, load_in_4bit=True)
    torch.testing.assert_close(stored(TOKENS).logits, fresh(TOKENS).logits)
    with pytest.raises(InputError, match="stored quantised"):
        opened(tmp_path, trainable_layers=1)
    assert truetune.plan(model=tmp_path, data=sft_rows(2)).settings.lora_r == 16


def test_a_qlora_adapter_continues_on_the_quantised_base(models, rows, tmp_path):
    settings = {"data": rows, "eval_data": rows, "load_in_4bit": True, "precision": "fp32", "max_steps": 1}
    first = truetune.train(model=models["wide"], output_dir=tmp_path / "a", lora_r=2, learning_rate=1e-2, **settings)
    truetune.train(model=str(tmp_path / "a"), output_dir=tmp_path / "b", lora_r=4, use_dora=True, **settings)
    assert step_lines(tmp_path / "b")[0]["loss"] == pytest.approx(first.eval["eval_loss"], rel=1e-5)
