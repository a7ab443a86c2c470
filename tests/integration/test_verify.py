"""`truetune verify` against the real llama.cpp, Ollama and `truetune serve`: right exports, and planted faults."""

import json
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from tokenizers import processors

import truetune
from tests.helpers.gguf_models import FAMILIES, gemma_tokenizer, gguf, real_template, saved_family
from tests.helpers.local_servers import free_port, llama_server, ollama_server, program
from tests.helpers.notices import said_notices
from tests.helpers.tiny import CHATML, make_model, make_tokenizer, write_jsonl
from truetune.cli.main import main
from truetune.data.rendering.chat_templates import BUILT_IN
from truetune.endpoint import Endpoint
from truetune.inference.serving.reader import RequestReader
from truetune.inference.serving.server import Server, listen

SYSTEM = "be quick"
BOS = "<|endoftext|>"
END = "<done>"  # llama.cpp knows the usual ends of a turn by name, whatever a file says
TEMPLATE = "{{ bos_token }}" + BUILT_IN["chatml"].replace("<|im_end|>", END)
ANSWERS = {"red cat": "the dog sleeps", "a bird": "sings over the hill", "stone": "a café", "big river": "runs slow"}
PARAMETERS = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "a", "parameters": PARAMETERS}}]
CALL = {"type": "function", "function": {"name": "find", "arguments": {"q": "cat"}}}


def rows():
    chats = [[{"role": "user", "content": ask}, {"role": "assistant", "content": say}] for ask, say in ANSWERS.items()]
    chats[1][1]["reasoning_content"] = "small blue"
    calling = [
        {"role": "user", "content": "under"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "green"},
        {"role": "assistant", "content": "a green cat"},
    ]
    plain = [calling[0], {"role": "assistant", "content": "small"}]
    return [*({"messages": chat} for chat in [*chats, plain]), {"messages": calling, "tools": TOOLS}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """An adapter that knows its rows by heart, under a system prompt. Its base puts BOS before every text."""
    folder = tmp_path_factory.mktemp("verify")
    tokenizer = make_tokenizer(chat=False)
    tokenizer.add_tokens([END], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.bos_token = BOS
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "base")
    stops = [0, tokenizer.convert_tokens_to_ids(END)]
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "tie_word_embeddings": False, "initializer_range": 0.2}
    make_model(eos_token_id=stops, **sizes).save_pretrained(folder / "base")
    truetune.train(
        model=folder / "base",
        data=write_jsonl(folder / "rows.jsonl", rows()),
        system_prompt=SYSTEM,
        output_dir=folder / "run",
        **{"lora_r": 16, "max_steps": 70, "batch_size": 6, "learning_rate": 0.01, "precision": "fp32"},
    )
    return folder / "run"


@pytest.fixture(scope="module")
def files(run):
    """The run's GGUF and Modelfile, with the base's file and the adapter's beside them."""
    out = truetune.export(run, run.parent / "out", "gguf").path
    shutil.copy(truetune.export(run, run.parent / "alone", "gguf_adapter").path / "adapter-f16.gguf", out)
    base = truetune.export(run.parent / "base", run.parent / "of_base", "gguf").path
    shutil.copy(base / "model-f16.gguf", out / "base.gguf")
    shutil.copy(run.parent / "alone" / "chat_template.jinja", out / "trained.jinja")
    trained = (out / "trained.jinja").read_text()
    (out / "two_bos.jinja").write_text(trained.replace("{{ bos_token }}", "{{ bos_token * 2 }}"))
    (out / "bare.jinja").write_text(TEMPLATE)
    shutil.copy(out / "model-f16.gguf", out / "endless.gguf")
    set_value(out / "endless.gguf", "tokenizer.ggml.eot_token_id", 0)
    shutil.copy(out / "adapter-f16.gguf", out / "half.gguf")
    set_value(out / "half.gguf", "adapter.lora.alpha", 8.0)
    return out


def set_value(file, key, value):
    field = gguf.GGUFReader(file, "r+").fields[key]
    field.parts[field.data[0]][0] = value


def outcomes(result):
    return {check.name: check.outcome for check in result.checks}


def assert_found(result, code):
    """The first difference is the planted one, or there is none, and then all was checked."""
    if code is None:
        assert set(outcomes(result).values()) == {"same"} and len(result.checks) == 6, result.to_json()
        assert "1 calls were read alike" in result.checks[3].text
        return
    assert not result and result.difference.code == code, repr(result.checks[-1])
    assert result.checks[-1] is result.difference and result.difference.remedy
    if code == "other_scale":
        assert "adapter at another scale" in result.difference.text


TRAINED = "--chat-template-file trained.jinja"
IN_LLAMA_CPP = {
    "merged": (None, "model-f16.gguf"),
    "adapter": (None, f"base.gguf --lora adapter-f16.gguf {TRAINED}"),
    "two BOS": ("doubled_bos", "model-f16.gguf --chat-template-file two_bos.jinja"),
    "template": ("other_template", "model-f16.gguf --chat-template chatml"),
    "system prompt": ("system_prompt_lost", "model-f16.gguf --chat-template-file bare.jinja"),
    "stop token": ("stop_token_missing", "endless.gguf"),
    "reasoning": ("reasoning_differs", "model-f16.gguf --reasoning-format none"),
    "base": ("base_model", f"base.gguf {TRAINED}"),
    "half": ("other_scale", f"base.gguf --lora-scaled adapter-f16.gguf:0.5 {TRAINED}"),
    "penalty": ("not_greedy", "model-f16.gguf --presence-penalty 30"),
}


@pytest.mark.parametrize("case", IN_LLAMA_CPP)
def test_llama_cpp(run, files, case, monkeypatch):
    code, command = IN_LLAMA_CPP[case]
    model, *options = command.split()
    monkeypatch.chdir(files)
    with llama_server(files / model, *options) as call:
        assert_found(truetune.verify(run, call.url, max_new_tokens=48), code)


def test_the_card_of_an_adapter_has_the_command_that_passes(run, files):
    options = IN_LLAMA_CPP["adapter"][1].replace("trained.jinja", "chat_template.jinja")
    assert f"llama-server -m {options} " in (run.parent / "alone" / "README.md").read_text()


def test_a_four_bit_file_is_held_to_its_own_rounding(run, files, tmp_path):
    options = {"dtype": "q4_0", "llama_cpp": Path(program("llama-quantize")).parent}
    file = truetune.export(run, tmp_path / "small", "gguf", **options).path / "model-q4_0.gguf"
    with llama_server(file) as call:
        assert truetune.verify(run, call.url, max_new_tokens=48).passed
        assert not truetune.verify(run, call.url, max_new_tokens=48, dtype="f16").passed
    base = truetune.export(run.parent / "base", tmp_path / "base", "gguf", **options).path / "model-q4_0.gguf"
    half = ["--lora", files / "half.gguf", "--chat-template-file", files / "trained.jinja"]
    with llama_server(base, *half) as call:
        assert_found(truetune.verify(run, call.url, max_new_tokens=48), "other_scale")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def without_system(modelfile):
    return modelfile.replace(f'SYSTEM """{SYSTEM}"""', "").replace(f"<|im_start|>system\\n{SYSTEM}{END}\\n", "")


IN_OLLAMA = {
    "merged": (None, str),
    "adapter": (None, lambda text: text.replace("model-f16.gguf", "base.gguf\nADAPTER ./adapter-f16.gguf")),
    "bos": ("doubled_bos", lambda text: text.replace('TEMPLATE """', f'TEMPLATE """{BOS}')),
    "template": ("other_template", lambda text: text.replace("assistant\\n", "model\\n")),
    "system": ("system_prompt_lost", without_system),
    "stop": (
        "stop_token_missing",
        lambda text: text.replace("model-f16", "endless").replace(f'PARAMETER stop "{END}"', ""),
    ),
    "early": ("stops_early", lambda text: text + 'PARAMETER stop " sleeps"\n'),
    "tools": ("tools_differ", lambda text: text.replace("{{ if .ToolCalls }}<tool_call>", "{{ if .ToolCalls }}[CALL]")),
    "base": ("base_model", lambda text: text.replace("model-f16", "base")),
    "half": ("other_scale", lambda text: text.replace("model-f16.gguf", "base.gguf\nADAPTER ./half.gguf")),
}


@pytest.mark.parametrize("case", IN_OLLAMA)
def test_ollama(run, files, ollama, case):
    create, call = ollama
    code, change = IN_OLLAMA[case]
    (files / case).write_text(change((files / "Modelfile").read_text()) + "PARAMETER num_thread 1\n")
    create(case, files, case)
    assert_found(truetune.verify(run, call.url, model=case, max_new_tokens=48), code)


def test_ollama_returns_the_call_and_the_reasoning(run, files, ollama):
    create, call = ollama
    create("plain", files)
    options = {"model": "plain", "stream": False, "options": {"temperature": 0, "num_thread": 1}}
    message = call("/api/chat", messages=[{"role": "user", "content": "under"}], tools=TOOLS, **options)["message"]
    assert [each["function"]["arguments"] for each in message["tool_calls"]] == [{"q": "cat"}]
    message = call("/api/chat", messages=[{"role": "user", "content": "a bird"}], **options)["message"]
    assert (message["thinking"].strip(), message["content"]) == ("small blue", ANSWERS["a bird"])


@contextmanager
def served(model, change=None):
    chat = truetune.Chat(model, device="cpu")
    if change:
        change(chat)
    with listen("127.0.0.1", 0, None) as listener:
        server = Server(chat, "model", None, 64, 4)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=(listener,))
        thread.start()
        try:
            yield url
        finally:
            server.http.should_exit = True
            thread.join()


def with_template(change):
    return lambda chat: setattr(chat.tokenizer, "chat_template", change(chat.tokenizer.chat_template))


def scaled(factor):
    def change(chat):
        for module in chat.model.modules():
            if hasattr(module, "scale_layer"):
                module.scale_layer(factor)

    return change


IN_SERVE = {
    "right": (None, None),
    "bos": ("doubled_bos", with_template(lambda text: "{{ bos_token }}" + text)),
    "template": ("other_template", with_template(lambda _: CHATML)),
    "system": ("system_prompt_lost", lambda chat: setattr(chat, "system_prompt", None)),
    "base": ("base_model", scaled(0)),
    "half": ("other_scale", scaled(0.5)),
}


@pytest.mark.parametrize("case", IN_SERVE)
def test_truetune_serve(run, case):
    code, change = IN_SERVE[case]
    with served(run, change) as url:
        assert_found(truetune.verify(run, url, max_new_tokens=48), code)


def test_truetune_serve_without_its_stop_token(run, monkeypatch):
    class Endless(RequestReader):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.stop_token_ids = frozenset([0])

    monkeypatch.setattr("truetune.inference.serving.server.RequestReader", Endless)
    with served(run) as url:
        assert_found(truetune.verify(run, url, max_new_tokens=48), "stop_token_missing")


@contextmanager
def telling_little(url, garbled=None):
    """A gateway before that endpoint, which passes on answers and token counts, and no log-probs or ids.

    To the question `garbled`, it fails as llama.cpp does when its model writes invalid UTF-8.
    """
    behind = Endpoint(url, "url")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": [{"id": "model"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not self.path.startswith("/v1/") or body.keys() & {"logprobs", "logit_bias"}:
                return self.send(400, {"error": {"message": "not supported"}})
            if body["messages"][-1]["content"] == garbled:
                return self.send(500, {"error": {"message": "Failed to parse input at pos 22: \ufffd"}})
            return self.send(200, behind.post(self.path.removeprefix("/v1/"), body))

        def send(self, status, value):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as gateway:
        threading.Thread(target=gateway.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{gateway.server_port}/v1"
        gateway.shutdown()


@pytest.mark.parametrize(
    "case", ["right", "base", *(pytest.param(case, marks=pytest.mark.on_request) for case in ("bos", "system"))]
)
def test_an_endpoint_that_tells_only_counts_and_answers(run, case):
    code, change = IN_SERVE[case]
    with served(run, change) as url, telling_little(url) as gateway:
        result = truetune.verify(run, gateway, max_new_tokens=48)
    assert_found(result, code)
    assert code or "gives no log-probs" in result.checks[-1].text


def test_compare_outlasts_an_answer_that_the_server_cannot_read(run, tmp_path):
    data = write_jsonl(tmp_path / "asked.jsonl", [{"prompt": ask, "answer": ANSWERS[ask]} for ask in ANSWERS])
    with served(run) as url, telling_little(url, garbled="stone") as gateway, said_notices() as notices:
        reward = truetune.compare(url, gateway, data=data, max_completion_length=48)["metrics"]["reward"]
    assert reward["difference"] == pytest.approx(-1 / 4)
    assert any("could not read its model's answer to 1 of 4 rows" in notice for notice in notices)


def test_the_command_names_the_difference_and_exits_with_1(run, capsys):
    with served(run) as url:
        assert main(["verify", str(run), "--url", url, "--max_new_tokens", "48", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["passed"] is True
        assert main(["verify", str(run), "--url", url, "--model", "other"]) == 2
        assert "has no model other. It has model." in capsys.readouterr().err
    with served(run, IN_SERVE["system"][1]) as url:
        assert main(["verify", str(run), "--url", url]) == 1
    printed = capsys.readouterr().out
    assert "system prompt  DIFFERS" in printed and SYSTEM in printed and "send the system prompt with each" in printed
    assert main(["verify", str(run), "--url", f"http://127.0.0.1:{free_port()}/v1"]) == 2
    assert "cannot be reached" in capsys.readouterr().err


@pytest.mark.on_request
def test_a_run_whose_data_is_gone_is_sent_fixed_questions(run, tmp_path):
    (run.parent / "rows.jsonl").rename(tmp_path / "moved.jsonl")
    try:
        with served(run) as url, said_notices() as notices:
            assert truetune.verify(run, url, max_new_tokens=8).prompts == "3 fixed questions"
            assert_found(truetune.verify(run, url, data=tmp_path / "moved.jsonl", max_new_tokens=48), None)
    finally:
        (tmp_path / "moved.jsonl").rename(run.parent / "rows.jsonl")
    assert any("fixed questions" in notice for notice in notices)


@pytest.mark.on_request
def test_a_model_that_continues_text(tmp_path):
    make_model(eos_token_id=0).save_pretrained(tmp_path / "base")
    make_tokenizer(chat=False).save_pretrained(tmp_path / "base")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"text": f"{ask} {say} {say}"} for ask, say in ANSWERS.items()])
    settings = {"max_steps": 20, "batch_size": 4, "learning_rate": 0.01, "precision": "fp32", "fast_paths": False}
    truetune.train(model=tmp_path / "base", data=data, output_dir=tmp_path / "run", **settings)
    file = truetune.export(tmp_path / "run", tmp_path / "out", "gguf").path / "model-f16.gguf"
    with llama_server(file) as call, served(tmp_path / "base") as of_base:
        result = truetune.verify(tmp_path / "run", call.url, max_new_tokens=12)
        assert result.passed and "of the run's change" in result.checks[-1].text, result.to_json()
        assert_found(truetune.verify(tmp_path / "run", of_base, max_new_tokens=12), "base_model")


@pytest.mark.on_request
@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink", "gemma4"])
def test_calls_that_are_not_json_are_read_by_both_engines(ollama, tmp_path, name):
    template = real_template(name)
    if name == "gemma4":
        family = "gemma4_unified_text"
        changes = {"sliding_window": 512}  # Ollama differs past the window
        tokenizer = gemma_tokenizer("<bos>", ("<|turn>", "<turn|>"))
        marks = ["<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>']
        tokenizer.add_tokens(marks, special_tokens=True)
    else:
        family = "qwen3_5_text"
        changes = {}
        tokenizer = FAMILIES[family][0]()
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        template = re.sub(r"If you choose to call.*</IMPORTANT>", "", template)  # it is most of a tiny model's context
    tokenizer.chat_template = template
    saved_family(tmp_path, family, tokenizer, vocab_size=416, hidden_size=64, **changes)
    chats = rows()[3:] if name != "qwen3_5_think" else rows()
    truetune.train(
        model=tmp_path / "model",
        data=write_jsonl(tmp_path / "rows.jsonl", chats),
        output_dir=tmp_path / "run",
        **{"max_steps": 80, "batch_size": 6, "learning_rate": 0.01, "precision": "fp32", "fast_paths": False},
    )
    out = truetune.export(tmp_path / "run", tmp_path / "out", "gguf").path
    with (out / "Modelfile").open("a") as modelfile:
        modelfile.write("PARAMETER num_thread 1\n")
    ollama[0](name, out)
    with llama_server(out / "model-f16.gguf") as llama:
        for url, model in ((llama.url, None), (ollama[1].url, name)):
            result = truetune.verify(tmp_path / "run", url, model=model, max_new_tokens=100)
            assert result.passed and "1 calls were read alike" in result.checks[3].text, (url, model, result.checks)
