"""A result keeps what the run did not change of its base, and loads as the model that was trained."""

import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import truetune
from tests.helpers.architectures import save_family
from tests.helpers.notices import said_notices
from tests.helpers.tiny import CHATML, make_model, make_tokenizer, save_model, sft_rows
from truetune.data.tokenizers.overrides import PROBE
from truetune.model.quantization import import_bitsandbytes
from truetune.model.weights import tensor_files
from truetune.model.writing import writer

IDS = torch.arange(30, 384, 17)[None]
QUICK = {"precision": "fp32", "fast_paths": False, "learning_rate": 0.01, "device": "cpu"}
METHODS = pytest.mark.parametrize("method", [{}, {"lora_r": 2}], ids=["full", "lora"])


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits.float()


def loaded(folder, kind=AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, use_kernels=False)
    assert not report["missing_keys"]
    return model


def stored(folder):
    return {key: value.clone() for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()}


def edit_json(file, without=(), **changes):
    values = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in values.items() if key not in without}))


def trained(base, folder, **settings):
    """The trained model's logits, and its folder."""
    trainer = truetune.Trainer(model=base, **QUICK | settings)
    trainer.forward_backward(sft_rows(2))
    trainer.optim_step()
    with said_notices() as notices:
        trainer.save(folder)
    assert not [notice for notice in notices if "only what the loaded model" in notice or "saved config" in notice]
    with trainer.engine.scorer.plain_model() as model:
        return logits(model), folder


def assert_same(found, expected):
    assert found.dtype == expected.dtype and torch.equal(found, expected)


def as_mxfp4(folder):
    save_family(folder, "gpt_oss", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    tensors = stored(folder)
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    return tensors, {"quant_method": "mxfp4"}


def as_fp8(folder):
    save_family(folder, "qwen3_moe", num_hidden_layers=2, head_dim=16)
    tensors = stored(folder) | {"mtp.up_proj.weight": torch.randn(32, 32)}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors[f"{key}_scale_inv"] = torch.rand([size // 16 for size in tensors[key].shape]) / 50 + 0.01
        tensors[key] = (tensors[key] * 50).to(torch.float8_e4m3fn)
    return tensors, {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}


@METHODS
@pytest.mark.parametrize("make", [as_mxfp4, as_fp8])
def test_a_quantised_base_gives_a_plain_model_with_its_experts(tmp_path, make, method):
    tensors, config = make(base := tmp_path / "base")
    save_file(tensors, base / "model.safetensors")
    edit_json(base / "config.json", quantization_config=config)
    expected, run = trained(base, tmp_path / "run", **method)
    result = truetune.export(run, to=tmp_path / "out")
    torch.testing.assert_close(logits(loaded(result.path)), expected, atol=2e-4, rtol=0)
    found = stored(result.path)
    assert {value.dtype for value in found.values()} == {torch.float32} and result.drift.kl < 1e-6
    assert not [key for key in found if "scale" in key] and "quant" not in (result.path / "config.json").read_text()
    if make is as_fp8:
        corner = tensors["mtp.up_proj.weight"].float()[16:, :16] * tensors["mtp.up_proj.weight_scale_inv"][1, 0]
        assert_same(found["mtp.up_proj.weight"][16:, :16], corner)


@METHODS
def test_tensors_dtypes_and_files_that_the_run_left_alone_are_kept(tmp_path, method):
    save_family(base := tmp_path / "base", "glm4_moe", num_hidden_layers=2, eos_token_id=2)
    tensors = {key: value.bfloat16() for key, value in stored(base).items()}
    (bias,) = [key for key in tensors if key.endswith("e_score_correction_bias")]
    tensors |= {bias: torch.rand(4) + 7, "mtp.fc.weight": torch.randn(4, 4).bfloat16(), "mtp.steps": torch.arange(3)}
    save_file(tensors, base / "model.safetensors")
    edit_json(base / "config.json", dtype="bfloat16", own_key={"a": [1]})
    for name in ("LICENSE", "consolidated.pth"):
        (base / name).write_text(name)
    _, run = trained(base, tmp_path / "run", **method)
    with said_notices() as notices:
        default, narrow = (truetune.export(run, to=tmp_path / f"{each}", dtype=each).path for each in (None, "bf16"))
    for folder in (default, narrow):
        found = stored(folder)
        assert found.keys() == tensors.keys() and (folder / "LICENSE").read_text() == "LICENSE"
        for key in (bias, "mtp.fc.weight", "mtp.steps", *["model.embed_tokens.weight"] * bool(method)):
            assert_same(found[key], tensors[key])
        assert not (folder / "consolidated.pth").exists()
    assert {value.dtype for key, value in found.items() if "_proj" in key or "norm" in key} == {torch.bfloat16}
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (base, narrow))
    assert after == before
    assert not method or any("consolidated.pth" in notice for notice in notices)


@METHODS
def test_a_base_from_transformers_4_is_written_as_that_version_reads_it(tmp_path, method):
    base = Path(save_model(tmp_path / "base"))
    old = {"rope_theta": 500000.0, "rope_scaling": None, "torch_dtype": "float32", "transformers_version": "4.44.0"}
    edit_json(base / "config.json", without=("rope_parameters", "dtype"), **old)
    (base / "chat_template.jinja").unlink()
    edit_json(base / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template=CHATML)
    out = truetune.export(trained(base, tmp_path / "run", **method)[1], to=tmp_path / "out").path
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        assert (out / name).read_bytes() == (base / name).read_bytes(), name

    rope = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}}
    expected, run = trained(base, tmp_path / "grown", new_tokens=[f"<{n}>" for n in range(99)], model_config=rope)
    config, names = (json.loads((run / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (1e6, 2.0) and config["vocab_size"] > 384
    assert names["tokenizer_class"] == "PreTrainedTokenizerFast"
    torch.testing.assert_close(logits(loaded(run)), expected, atol=1e-4, rtol=0)


@METHODS
def test_a_pickled_base_with_bare_names_keeps_them(tiny_gpt2, tmp_path, method):
    base = shutil.copytree(tiny_gpt2, tmp_path / "base")
    tensors = {key.removeprefix("transformer."): value for key, value in stored(base).items()}
    torch.save(tensors := tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()}, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    expected, run = trained(base, tmp_path / "run", **method)
    out = truetune.export(run, to=tmp_path / "out").path
    assert stored(out).keys() == tensors.keys() and not (out / "pytorch_model.bin").exists()
    torch.testing.assert_close(logits(loaded(out)), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_an_adapter_goes_between_the_text_model_and_the_whole_one(tmp_path):
    base, _ = save_family(tmp_path / "base", "qwen3_5")
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", modules_to_save=["embed_tokens"])
    theirs = get_peft_model(loaded(base), config)
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    theirs.save_pretrained(tmp_path / "theirs")
    merged = loaded(truetune.export(tmp_path / "theirs", to=tmp_path / "out").path, AutoModelForImageTextToText)
    torch.testing.assert_close(logits(merged), logits(theirs), atol=1e-4, rtol=0)

    expected, ours = trained(base, tmp_path / "ours", lora_r=2, modules_to_save=["embed_tokens"])
    assert (expected - logits(loaded(base))).abs().max() > 0.01
    for kind in (AutoModelForCausalLM, AutoModelForImageTextToText):
        torch.testing.assert_close(
            logits(PeftModel.from_pretrained(loaded(base, kind), ours)), expected, atol=1e-4, rtol=0
        )


@METHODS
def test_a_qwen2_config_with_ones_own_tokenizer_reloads_with_the_trained_ids(tmp_path, method):
    base, own = save_model(tmp_path / "base", "qwen2"), make_tokenizer()
    own.save_pretrained(tmp_path / "own")
    assert AutoTokenizer.from_pretrained(base).encode(PROBE) != own.encode(PROBE)
    _, run = trained(base, tmp_path / "run", tokenizer=tmp_path / "own", **method)
    for folder in (run, truetune.export(run, to=tmp_path / "out").path):
        assert AutoTokenizer.from_pretrained(folder).encode(PROBE) == own.encode(PROBE)


def test_a_class_that_overrides_tokenizer_json_is_named(tmp_path):
    with said_notices() as notices:
        truetune.inspect(model=save_model(tmp_path, "qwen2"), data=sft_rows(2))
    assert any("Qwen2Tokenizer, whose own rules override tokenizer.json" in notice for notice in notices)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_that_is_only_in_a_processors_file(tiny_llama, tmp_path, name):
    base = shutil.copytree(tiny_llama, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    (base / name).write_text(json.dumps({"chat_template": f"stone{CHATML}"}))
    ((_, (spans,)),) = truetune.inspect(model=base, data=sft_rows(1)).examples(1)
    assert spans[0][0].startswith("stone<|im_start|>user")
    for folder in (trained(base, tmp_path / "run")[1], truetune.export(base, to=tmp_path / "out").path):
        assert AutoTokenizer.from_pretrained(folder).chat_template == f"stone{CHATML}"


@pytest.mark.parametrize("format", ["merged", "gguf"])
def test_two_exports_are_the_same_and_hold_few_tensors_at_once(tmp_path, monkeypatch, format):
    _, run = trained(save_model(tmp_path / "base", num_hidden_layers=6), tmp_path / "run", lora_r=2)
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 100_000)
    read, alive, most = tensor_files._read, [], []

    def watched(file, key):
        value = read(file, key)
        alive.extend([weakref.ref(value.untyped_storage())] * (value.ndim > 1))
        most.append(sum(each() is not None for each in alive))
        return value

    monkeypatch.setattr(tensor_files, "_read", watched)
    results = [truetune.export(run, to=tmp_path / name, format=format) for name in "ab"]
    first, second = ({name: (each.path / name).read_bytes() for name in each.files} for each in results)
    assert first == second and results[0].drift == results[1].drift
    assert 1 <= max(most) <= 3 and len(alive) > 2 * 43  # the model has 43 matrices
    assert format == "gguf" or ("model.safetensors.index.json" in first and loaded(results[0].path))


def lose_a_tensor(tensors):
    del tensors["model.layers.1.mlp.up_proj.weight"]


def change_a_value(tensors):
    tensors["model.layers.1.mlp.up_proj.weight"] = torch.zeros(64, 32)


@pytest.mark.parametrize("fault", [lose_a_tensor, change_a_value])
def test_an_export_that_loads_as_another_model_is_refused(tiny_llama, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(writer, "write_shards", lambda to, each, _: fault(each) or tensor_files.write_shards(to, each))
    with pytest.raises(truetune.RunError, match=r"would not load as the trained model.*layers\.1\.mlp\.up_proj"):
        truetune.export(tiny_llama, to=tmp_path / "out")
    assert not list(tmp_path.iterdir())


@METHODS
def test_a_save_that_loads_as_another_model_fails_and_keeps_its_files(tiny_llama, tmp_path, monkeypatch, method):
    def corrupted(check):
        def call(folder, *others):
            (file,) = folder.glob("*.safetensors")
            file.write_bytes(file.read_bytes()[:-4] + torch.tensor(3.0).numpy().tobytes())
            return check(folder, *others)

        return call

    for name in ("verify_model", "verify_adapter"):
        monkeypatch.setattr(writer, name, corrupted(getattr(writer, name)))
    with pytest.raises(truetune.RunError, match="has other values"):
        truetune.Trainer(model=tiny_llama, **QUICK, **method).save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["unverified"] and stored(tmp_path / "unverified")


def test_a_base_that_vanishes_during_training_does_not_lose_the_result(tiny_llama, tmp_path):
    trainer = truetune.Trainer(model=shutil.copytree(tiny_llama, tmp_path / "base"), **QUICK)
    shutil.rmtree(tmp_path / "base")
    torch.testing.assert_close(logits(loaded(trainer.save(tmp_path / "run"))), logits(make_model()))
    assert AutoTokenizer.from_pretrained(tmp_path / "run").chat_template == CHATML


def test_quantised_experts_are_part_of_the_model_as_trained(tmp_path):
    pytest.importorskip("bitsandbytes")
    base = save_model(tmp_path / "base", "mixtral", hidden_size=64, num_local_experts=2, num_hidden_layers=1)
    settings = {"model": base, "lora_r": 2, "load_in_4bit": True, "max_steps": 1, "sample_max_new_tokens": 1}
    run = truetune.train(data=sft_rows(2), output_dir=tmp_path / "run", **settings, **QUICK).output_dir
    out = truetune.export(run, to=tmp_path / "out", dequantize=True).path
    losses = [truetune.evaluate(model=each, data=sft_rows(2), precision="fp32")["eval_loss"] for each in (run, out)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.fixture(scope="module")
def stored_in_4_bits(tmp_path_factory):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    folder = tmp_path_factory.mktemp("bnb")
    import_bitsandbytes()
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    options = {"quantization_config": config, "dtype": torch.bfloat16, "device_map": "cpu", "use_kernels": False}
    AutoModelForCausalLM.from_pretrained(save_model(folder / "plain", hidden_size=64), **options).save_pretrained(
        folder
    )
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_base_stored_in_4_bits_trains_as_qlora(stored_in_4_bits, tmp_path, precision):
    settings = {"model": stored_in_4_bits, "lora_r": 2, "load_in_4bit": precision == "fp32", "precision": precision}
    run = truetune.train(
        data=sft_rows(4), max_steps=1, sample_max_new_tokens=1, output_dir=tmp_path / "run", **settings
    )
    summary = dict(json.loads((run.output_dir / "state.json").read_text())["summary"])
    assert "4-bit base" in summary["parameters"] and summary["layout"].startswith("packed")
    if precision == "fp32":
        both = run.output_dir, truetune.export(run.output_dir, to=tmp_path / "out").path
        losses = [truetune.evaluate(model=each, data=sft_rows(2), precision="fp32")["eval_loss"] for each in both]
        assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_70b_base_stored_in_4_bits_is_planned_as_qlora(stored_in_4_bits, tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    sizes |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "tie_word_embeddings": False}
    edit_json(Path(shutil.copy(stored_in_4_bits / "config.json", tmp_path)), **sizes)
    plan = truetune.plan(model=tmp_path, data=sft_rows(2), lora_r=16, precision="bf16")
    assert 36 < plan.parts["weights"] / 2**30 < 39
