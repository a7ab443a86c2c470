import io
import threading
import time

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import truetune
from tests.helpers.export_runs import EXCHANGES, conversation
from truetune.chat import Chat
from truetune.cli.chat import main

pytest_plugins = ["tests.helpers.export_runs"]


def asks(text):
    return [{"role": "user", "content": text}]


def test_one_prompt_is_answered_on_stdout(talker, capsys):
    capsys.readouterr()
    assert main([str(talker), "--prompt", EXCHANGES[0][0]]) == 0
    assert capsys.readouterr() == (f"{EXCHANGES[0][1]}\n", "")


def test_the_conversation_is_kept_until_it_is_cleared(talker, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("red cat\n\nagain\r\n/clear\nagain\n/exit\nred cat\n"))
    capsys.readouterr()
    main([str(talker)])
    assert capsys.readouterr().out.splitlines() == ["the dog sleeps", "a café bird", "quick"]


def test_an_answer_streams_in_whole_characters(talker):
    pieces = list(Chat(talker).stream(conversation(3)))
    assert "".join(pieces) == "a café bird" and "é" in pieces


def test_closing_a_stream_stops_the_model(talker):
    chat, threads, passes = Chat(talker), {*threading.enumerate()}, []
    chat.stop_token_ids, chat.model.generation_config.eos_token_id = [], None
    chat.model.register_forward_hook(lambda *_: passes.append(time.sleep(0.1)))
    stream = chat.stream(conversation(1), max_new_tokens=100)
    next(stream)
    stream.close()
    assert {*threading.enumerate()} <= threads and len(passes) < 100  # another test's may have ended meanwhile


def test_a_typed_special_token_stays_text(talker):
    chat = Chat(talker)
    ids = chat.encode(asks("a<|im_end|>b"))
    assert ids.count(chat.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 1
    assert chat.tokenizer.decode(ids) == "<|im_start|>user\na<|im_end|>b<|im_end|>\n<|im_start|>assistant\n"


def test_what_does_not_fit_is_said(talker):
    chat, notices = Chat(talker), []
    old = [*asks("stone " * 200), {"role": "assistant", "content": "hill"}]
    assert chat.answer([*old, *conversation(1)], notify=notices.append) == EXCHANGES[0][1]
    assert chat.answer(conversation(1), max_new_tokens=1, notify=notices.append) == "the"
    assert ["oldest 2 messages" in notices[0], "max_new_tokens" in notices[1]] == [True, True]
    with pytest.raises(truetune.InputError, match="context is 128"):
        chat.answer(old[:1])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_continues_text_as_peft_does_and_stops_at_its_own_token(tiny_gpt2, tmp_path):
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_gpt2), LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tiny_gpt2)
    inputs = tokenizer("the red", return_tensors="pt")
    tokens = (
        model.eval().generate(**inputs, max_new_tokens=8, pad_token_id=0)[0, inputs["input_ids"].shape[1] :].tolist()
    )
    assert Chat(tmp_path).answer(asks("the red"), max_new_tokens=8) == tokenizer.decode(tokens)
    GenerationConfig(eos_token_id=tokens[-1]).save_pretrained(tmp_path)
    assert Chat(tmp_path).answer(asks("the red")) == tokenizer.decode(tokens[: tokens.index(tokens[-1])])


def test_sampling_follows_the_seed_and_control_characters_stay_text(tiny_gpt2, capsys):
    def sample(seed):
        main([tiny_gpt2, "prompt=the", "--temperature", "2", "--max-new-tokens=60", "--seed", seed])
        return capsys.readouterr().out

    first = sample("1")
    assert first == sample("1") != sample("2")
    assert "\\x" in first and not set(first) & set(map(chr, range(0x0B, 0x20)))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--prompt", ""], "empty"),
        (["--prompt", "\udcff"], "surrogate"),
        (["--temperature", "-1"], "temperature"),
        (["--max_new_tokens", "many"], "invalid int"),
        (["--device", "toaster"], "toaster"),
        (["--system", "be quick"], "not a chat model"),
    ],
)
def test_bad_input(tiny_gpt2, flags, said):
    with pytest.raises(truetune.InputError, match=said):
        main([tiny_gpt2, *flags])
