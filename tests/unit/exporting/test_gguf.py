"""GGUF files, run by real llama.cpp and Ollama and compared with transformers."""

import functools
import io
import os
import random

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_WORDS
from transformers.tokenization_utils_base import generate_merges

import truetune
from tests.helpers.export_runs import EXCHANGES, conversation
from tests.helpers.local_servers import llama_server, ollama_server
from tests.helpers.notices import said_notices
from tests.helpers.tiny import CHATML, WORDS, make_model, make_tokenizer, sentence
from truetune import Chat

pytest_plugins = ["tests.helpers.export_runs"]

gguf = pytest.importorskip("gguf")
sentencepiece = pytest.importorskip("sentencepiece")

TEXT = "The cat's 12345 dogs, I'LL runOver\n\n  hills.\tcafé 漢字 🙂 (a+b)/2!\n"
CHAT = [
    {"role": "system", "content": "be quick"},
    {"role": "user", "content": "the red cat"},
    {"role": "assistant", "content": "sleeps {{ .Here }}"},
    {"role": "user", "content": "a blue bird 123"},
]
LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}"
    r"\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}<<{{ m.content }}>>"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)
TURNS = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def corpus():
    rng = random.Random(0)
    return [sentence(rng, 12) for _ in range(100)] + [TEXT] * 30


def byte_tokenizer(words, ignore_merges=False, digits=False):
    """Trained with no splitting, so that its merges cross words and any other splitter gives other ids."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    special, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*WORDS, *[TEXT] * 3], trainer)
    steps = [pre_tokenizers.Split(Regex(words), "isolated"), as_bytes] if words else [pre_tokenizers.ByteLevel(False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True)] * digits + steps)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHATML)


@functools.cache
def pieces():
    file = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 376, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(corpus()), model_writer=file, **options)
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    vocab = {model.id_to_piece(index): index for index in range(len(model))}
    return {"vocab": vocab, "merges": generate_merges(vocab)}


def mistral_tokenizer():
    return LlamaTokenizer(**pieces(), add_bos_token=True, chat_template=INST)


def gemma_tokenizer():
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    tokenizer = GemmaTokenizer(**pieces(), **names, add_bos_token=True, chat_template=TURNS)
    tokenizer.add_tokens(["<turn>", "<done>"], special_tokens=True)
    return tokenizer


LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
GEMMA = {"head_dim": 16, "sliding_window": 8, "query_pre_attn_scalar": 4}
FAMILIES = {
    "llama": (
        lambda: byte_tokenizer(LLAMA3_WORDS, ignore_merges=True),
        {"rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}, "attention_bias": True},
    ),
    "mistral": (mistral_tokenizer, {"tie_word_embeddings": False, "head_dim": 16}),
    "mixtral": (lambda: byte_tokenizer(TEKKEN_WORDS, ignore_merges=True), {"num_local_experts": 4}),
    "qwen2": (lambda: byte_tokenizer(QWEN_WORDS), {}),
    "qwen3": (
        lambda: byte_tokenizer(None, digits=True),
        {"head_dim": 16, "rope_parameters": LLAMA3_ROPE | {"rope_type": "yarn", "factor": 16.0}},
    ),
    "qwen3_moe": (
        lambda: byte_tokenizer(LLAMA3_WORDS),
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma": (gemma_tokenizer, {"head_dim": 16}),
    "gemma2": (gemma_tokenizer, GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3_text": (gemma_tokenizer, GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "gpt2": (lambda: byte_tokenizer(None), {}),
}


def saved_family(folder, family, tokenizer=None, **changes):
    tokenizer = tokenizer or FAMILIES[family][0]()
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
    model = make_model(family, **{"initializer_range": 0.2} | ids | FAMILIES.get(family, (None, {}))[1] | changes)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.config._attn_implementation = "eager"  # the one that caps Gemma 2's scores
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return model.eval(), AutoTokenizer.from_pretrained(folder / "model")


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(-1)


@pytest.mark.parametrize(
    ("family", "dtype"), [*((name, "f16") for name in FAMILIES), ("llama", "q8_0"), ("gpt2", "q8_0")]
)
def test_llama_cpp_gives_the_same_tokens_and_answer(tmp_path, family, dtype):
    model, tokenizer = saved_family(tmp_path, family)
    result = truetune.export(tmp_path / "model", to=tmp_path / "out", format="gguf", dtype=dtype)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    answer, log_probs = greedy(model, prompt, 6)
    with llama_server(tmp_path / "out" / f"model-{dtype}.gguf") as call:
        rendered = call("/apply-template", messages=CHAT)["prompt"]
        assert call("/tokenize", content=rendered, add_special=True)["tokens"] == prompt
        text = (tokenizer.bos_token or "") + TEXT
        assert call("/tokenize", content=text)["tokens"] == tokenizer.encode(text, add_special_tokens=False)
        for step, token in enumerate(answer):
            # The grammar keeps the reply valid text. The probabilities are from before it is applied.
            found = call(
                "/completion",
                prompt=prompt + answer[:step],
                n_predict=1,
                temperature=0,
                n_probs=5,
                grammar='root ::= "a"',
            )
            top = found["completion_probabilities"][0]["top_logprobs"]
            assert top[0]["id"] == token or dtype == "q8_0"
            expected = [float(log_probs[step, entry["id"]]) for entry in top]
            assert [entry["logprob"] for entry in top] == pytest.approx(expected, abs=0.02 if dtype == "f16" else 0.25)
    assert 0 < result.drift.kl < (1e-4 if dtype == "f16" else 1e-2)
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
    handed.write_bytes(right[:-4000] + bytes(4000))
    with said_notices() as notices:
        assert truetune.export(talker, to=tmp_path / "torn", format="gguf", converter=tmp_path).drift.kl > 0.01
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


def test_gemma_needs_no_method_that_gguf_0_17_lacks(tmp_path, monkeypatch):
    for name in ("add_sliding_window_pattern", "add_rope_freq_base_swa"):
        monkeypatch.delattr(gguf.GGUFWriter, name, raising=False)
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
