"""GGUF files, run by real llama.cpp and Ollama and compared with transformers."""

import os

import pytest
from tokenizers import normalizers

import truetune
from tests.helpers.export_runs import EXCHANGES, conversation
from tests.helpers.gguf_models import (
    CHAT,
    EXACT_CACHE,
    FAMILIES,
    TEXT,
    assert_llama_cpp_follows,
    byte_tokenizer,
    gemma_tokenizer,
    gguf,
    mistral_tokenizer,
    saved_family,
)
from tests.helpers.local_servers import llama_server, ollama_server
from tests.helpers.notices import said_notices
from tests.helpers.tiny import CHATML, make_tokenizer
from truetune import Chat
from truetune.exporting.gguf_file.vocabulary import describe_vocabulary

pytest_plugins = ["tests.helpers.export_runs"]


# In 16 bits, these two choose other experts where their routers nearly tie.
TYPES = dict.fromkeys(FAMILIES, "f16") | {"qwen3_5_moe_text": "f32", "gemma4_text": "f32"}


@pytest.mark.parametrize(("family", "dtype"), [*TYPES.items(), ("llama", "q8_0"), ("gpt2", "q8_0"), ("qwen2", "bf16")])
def test_llama_cpp_gives_the_same_tokens_and_answer(tmp_path, family, dtype):
    model, tokenizer = saved_family(tmp_path, family)
    result = truetune.export(tmp_path / "model", to=tmp_path / "out", format="gguf", dtype=dtype)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    with llama_server(tmp_path / "out" / f"model-{dtype}.gguf", *EXACT_CACHE * (dtype == "f32")) as call:
        rendered = call("/apply-template", messages=CHAT)["prompt"]
        assert call("/tokenize", content=rendered, add_special=True)["tokens"] == prompt
        text = (tokenizer.bos_token or "") + TEXT
        assert call("/tokenize", content=text)["tokens"] == tokenizer.encode(text, add_special_tokens=False)
        assert_llama_cpp_follows(call, model, prompt, 0.02 if dtype in ("f16", "f32") else 0.25)
    least, most = {"f32": (-1, 1e-6), "f16": (0, 1e-4)}.get(dtype, (0, 1e-2))
    assert least < result.drift.kl < most
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader(result.path / f"model-{dtype}.gguf").tensors}
    assert kinds == {"F32", dtype.upper()}


def test_llama_cpp_has_the_trained_template_and_stops(talker, tmp_path):
    result = truetune.export(talker, to=tmp_path / "out", format="gguf")
    assert result.files == ("Modelfile", "README.md", "model-f16.gguf", "truetune_checksums.json")
    with llama_server(result.path / "model-f16.gguf") as call:
        for count, (_, answer) in zip((1, 3), EXCHANGES, strict=True):
            (choice,) = call("/v1/chat/completions", messages=conversation(count), temperature=0, max_tokens=30)[
                "choices"
            ]
            assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")


def test_a_stop_token_that_llama_cpp_does_not_know_by_name(tmp_path):
    tokenizer = gemma_tokenizer()
    done = tokenizer.convert_tokens_to_ids("<done>")
    saved_family(tmp_path, "gemma", tokenizer, eos_token_id=[tokenizer.eos_token_id, done])
    result = truetune.export(tmp_path / "model", to=tmp_path / "out", format="gguf")
    assert 'PARAMETER stop "<done>"' in (result.path / "Modelfile").read_text()
    with llama_server(result.path / "model-f16.gguf") as call:
        assert call("/completion", prompt="a", n_predict=5, logit_bias=[[done, 100]])["stop_type"] == "eos"


DEFAULT_SYSTEM = '{% if messages[0].role != "system" %}Say """{{ "{{" }}hi\\}}"""\n{% endif %}' + CHATML


def test_ollama_has_the_trained_template_and_stops(talker, tmp_path):
    quoting = make_tokenizer()
    quoting.chat_template = DEFAULT_SYSTEM
    with ollama_server(tmp_path) as (create, call):
        create("talker", truetune.export(talker, to=tmp_path / "talker", format="gguf").path)
        options = {"temperature": 0, "num_predict": 30, "num_thread": 1, "repeat_penalty": 1}
        reply = call("/api/chat", model="talker", messages=conversation(3), stream=False, options=options)
        assert (reply["message"]["content"], reply["done_reason"]) == (EXCHANGES[1][1], "stop")
        for name, tokenizer, added in (("inst", mistral_tokenizer(), "<s>"), ("quoting", quoting, "")):
            saved_family(tmp_path / name, "mistral", tokenizer)
            create(name, truetune.export(tmp_path / name / "model", to=tmp_path / name / "out", format="gguf").path)
            for messages in (CHAT, CHAT[1:], CHAT[:2], CHAT[1:2]):
                reply = call(
                    "/api/chat", model=name, messages=messages, stream=False, _debug_render_only=True, options=options
                )
                expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
                assert added + reply["_debug_info"]["rendered_template"] == expected


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{% for m in messages if m.role != 'system' %}{{ m.content }}|{% endfor %}", "takes no system message"),
        ("{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}", "only in part"),
        ("{{ messages[-1].content }}", "Ollama will guess"),
    ],
)
def test_a_template_that_ollama_cannot_follow_is_said(template, said):
    from truetune.exporting.gguf_file.ollama import modelfile

    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    with said_notices() as notices:
        modelfile("model.gguf", tokenizer, [2], chat=True, bos_is_added=False)
    assert any(said in notice for notice in notices)


@pytest.mark.parametrize(
    ("family", "words", "changes", "said"),
    [
        ("phi", None, {}, "this model is phi"),
        ("qwen2", None, {"hidden_act": "relu"}, "no relu activation"),
        ("gpt2", None, {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("qwen2", None, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE"),
        ("llama", r"\S+", {}, "cuts text into words"),
        ("gemma3_text", None, {"layer_types": ["sliding_attention"] * 2}, "full-attention layers"),
        ("qwen3_5_text", None, {"linear_value_head_dim": 8}, "keys and values of one size"),
        ("gemma4_text", None, {"vocab_size_per_layer_input": 382}, "per-layer embedding for every token"),
        ("gemma", None, {"tie_word_embeddings": False}, "no head apart"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(tmp_path, family, words, changes, said):
    saved_family(tmp_path, family, byte_tokenizer(words), **changes)
    with pytest.raises(truetune.InputError, match=said):
        truetune.export(tmp_path / "model", to=tmp_path / "out", format="gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_rows_that_q8_0_cannot_hold_stay_f16_and_are_counted(tmp_path):
    saved_family(tmp_path, "qwen2", intermediate_size=48)
    with said_notices() as notices:
        truetune.export(tmp_path / "model", to=tmp_path / "out", format="gguf", dtype="Q8_0")
    assert any(notice.startswith("2 tensors stay F16") for notice in notices)


def test_a_tokenizer_that_changes_text_as_llama_cpp_does_not_is_said():
    def is_said(tokenizer, normalizer=None):
        tokenizer.backend_tokenizer.normalizer = normalizer or tokenizer.backend_tokenizer.normalizer
        caveats = describe_vocabulary(tokenizer, len(tokenizer), chat=False, architecture="llama").caveats
        return any("case, spaces or characters" in caveat for caveat in caveats)

    assert is_said(byte_tokenizer(None), normalizers.Lowercase()) and is_said(mistral_tokenizer(), normalizers.NFKC())
    assert not is_said(byte_tokenizer(None), normalizers.NFC())
    assert not is_said(mistral_tokenizer()) and not is_said(gemma_tokenizer())


def converter_script(folder, text):
    script = folder / "convert_hf_to_gguf.py"
    script.write_text(text)
    script.chmod(0o755)


def test_a_converter_on_the_path_runs_only_where_it_is_needed(talker, tmp_path, monkeypatch):
    converter_script(
        tmp_path,
        "import json, sys\nopen(__file__ + '.ran', 'w')\n"
        "sys.exit('EOS is ' + json.load(open(sys.argv[1] + '/tokenizer_config.json'))['eos_token'])\n",
    )
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert "model-f16.gguf" in truetune.export(talker, to=tmp_path / "own", format="gguf").files
    assert not list(tmp_path.glob("*.ran"))
    with pytest.raises(truetune.RunError, match=r"converter failed: EOS is <\|im_end\|>"):
        truetune.export(talker, to=tmp_path / "out", format="gguf", converter=tmp_path)
    saved_family(tmp_path, "phi", byte_tokenizer(None))
    with said_notices() as notices, pytest.raises(truetune.RunError, match="converter failed"):
        truetune.export(tmp_path / "model", to=tmp_path / "out", format="gguf")
    assert any("this model is phi" in notice and "found on PATH" in notice for notice in notices)


def convert_by_copying(folder, file):
    """A stand-in for the converter, which hands over a file that was made before."""
    converter_script(
        folder, f"import shutil, sys\nshutil.copy({str(file)!r}, sys.argv[sys.argv.index('--outfile') + 1])\n"
    )


def test_a_converters_file_is_read_back(talker, tmp_path):
    own = truetune.export(talker, to=tmp_path / "own", format="gguf")
    right = (own.path / "model-f16.gguf").read_bytes()
    of_the_base = truetune.export(talker.parent / "base", to=tmp_path / "base", format="gguf").path / "model-f16.gguf"
    data_start = gguf.GGUFReader(own.path / "model-f16.gguf").data_offset
    base_weights = of_the_base.read_bytes()[gguf.GGUFReader(of_the_base).data_offset :]
    convert_by_copying(tmp_path, handed := tmp_path / "handed.gguf")
    for content, said in [
        (right[: len(right) // 2], "cannot be read"),
        (of_the_base.read_bytes(), "trained chat template"),
        (right[:data_start] + base_weights, "lacks most of the model's weights"),
    ]:
        handed.write_bytes(content)
        with pytest.raises(truetune.RunError, match=said):
            truetune.export(talker, to=tmp_path / "out", format="gguf", converter=tmp_path)
    handed.write_bytes(right)
    assert truetune.export(talker, to=tmp_path / "out", format="gguf", converter=tmp_path).drift == own.drift
    # In 16 bits the export would try another rounding next, which this stand-in cannot follow.
    eight_bits = truetune.export(talker, tmp_path / "q8", "gguf", dtype="q8_0").path / "model-q8_0.gguf"
    handed.write_bytes(eight_bits.read_bytes()[:-4000] + bytes(4000))
    with said_notices() as notices:
        assert truetune.export(talker, tmp_path / "torn", "gguf", dtype="q8_0", converter=tmp_path).drift.kl > 0.01
    assert any("not found in the converter's file" in notice for notice in notices)


def test_a_converter_that_names_another_splitter_is_caught(talker, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            gguf.GGUFWriter, "add_tokenizer_pre", lambda writer, _: writer.add_string("tokenizer.ggml.pre", "smollm")
        )
        convert_by_copying(tmp_path, truetune.export(talker, tmp_path / "own", "gguf").path / "model-f16.gguf")
    with said_notices() as notices:
        truetune.export(talker, to=tmp_path / "out", format="gguf", converter=tmp_path)
    assert any("as smollm does" in notice for notice in notices)


@pytest.mark.parametrize("prompt", ["be quick\nand {{ .Small }}", 'say """\nPARAMETER stop "a"'])
def test_llama_cpp_and_ollama_give_a_chat_the_runs_system_prompt(tiny_llama, tmp_path, prompt):
    trainer = truetune.Trainer(model=tiny_llama, system_prompt=prompt, lora_r=2, device="cpu", fast_paths=False)
    out = truetune.export(trainer.save(tmp_path / "run"), to=tmp_path / "out", format="gguf").path
    assert ("\nSYSTEM " in (out / "Modelfile").read_text()) == ('"""' not in prompt)
    with llama_server(out / "model-f16.gguf") as llama, ollama_server(tmp_path) as (create, ollama):
        create("router", out)
        for asked, meant in ((CHAT[1:2], [{"role": "system", "content": prompt}, CHAT[1]]), (CHAT[:2], CHAT[:2])):
            expected = make_tokenizer().apply_chat_template(meant, add_generation_prompt=True, tokenize=False)
            assert llama("/apply-template", messages=asked)["prompt"] == expected
            reply = ollama("/api/chat", model="router", messages=asked, stream=False, _debug_render_only=True)
            assert reply["_debug_info"]["rendered_template"] == expected


def test_an_added_token_beyond_the_embedding_is_left_out_and_said(tmp_path):
    tokenizer = byte_tokenizer(None)
    rows = len(tokenizer)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    saved_family(tmp_path, "gemma", tokenizer, vocab_size=rows)
    with said_notices() as notices:
        result = truetune.export(tmp_path / "model", to=tmp_path / "out", format="gguf")
    assert any("<image>" in notice for notice in notices)
    assert len(gguf.GGUFReader(result.path / "model-f16.gguf").fields["tokenizer.ggml.tokens"].contents()) == rows


def test_gemmas_windowed_layers_are_described(tmp_path):
    saved_family(tmp_path, "gemma3_text")
    fields = gguf.GGUFReader(
        truetune.export(tmp_path / "model", tmp_path / "out", "gguf").path / "model-f16.gguf"
    ).fields
    assert fields["gemma3.attention.sliding_window_pattern"].contents() == 2
    assert fields["gemma3.rope.freq_base_swa"].contents() == 10_000


def test_the_drift_is_that_of_the_file(tmp_path, monkeypatch):
    saved_family(tmp_path, "llama")
    write = gguf.GGUFWriter.write_tensor_data
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", lambda writer, data: write(writer, data[::-1].copy()))
    assert truetune.export(tmp_path / "model", to=tmp_path / "out", format="gguf").drift.kl > 0.1


def test_a_reward_model_is_refused(tmp_path):
    model, _ = saved_family(tmp_path, "llama")
    model.config.update({"architectures": ["LlamaForSequenceClassification"], "num_labels": 1})
    model.config.save_pretrained(tmp_path / "model")
    with pytest.raises(truetune.InputError, match="is a reward model"):
        Chat(tmp_path / "model")
    with pytest.raises(truetune.InputError, match="is a reward model"):
        truetune.export(tmp_path / "model", to=tmp_path / "out", format="gguf")
