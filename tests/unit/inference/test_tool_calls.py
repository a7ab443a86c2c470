import json
import random
import re
from datetime import datetime
from types import SimpleNamespace

import pytest

from tests.helpers.datakit import assistant, stock_tokenizer, user
from truetune.data.rendering.template import Template
from truetune.data.tokenizers.encoder import TextEncoder
from truetune.inference.argument_types import typed_argument
from truetune.inference.serving.choices import ChatChoice, ChatReading, Showing
from truetune.inference.tool_calls import ResponseParser

KINDS = {"city": "string", "code": "string", "days": "integer", "metric": "boolean", "hours": "array"}
PROPERTIES = {key: {"type": kind, "description": key} for key, kind in KINDS.items()}
FUNCTION = {"name": "get_weather", "description": "W", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = [{"city": "São {Paulo}", "code": "7", "days": 3, "metric": True, "hours": [1, 2]}, {"city": "Rome"}]
CALLS = [{"type": "function", "function": {"name": "get_weather", "arguments": given}} for given in ARGUMENTS]
SEVERAL = ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "glm4moe", "glm5", "mistral_medium_3_5", "lfm2_2_5"]


def parser_of(name):
    tokenizer = stock_tokenizer(name)
    return tokenizer, ResponseParser(Template(TextEncoder(tokenizer), {}, datetime.now()))


@pytest.mark.parametrize("name", [*SEVERAL, "deepseekv3_v5", "olmo3_instruct", "llama3_1", "gptoss"])
def test_calls_are_read_as_the_template_writes_them(name):
    (tokenizer, parser), calls, rng = parser_of(name), CALLS if name in SEVERAL else CALLS[:1], random.Random(0)
    template = Template(TextEncoder(tokenizer), {}, datetime.now())
    whole = template.render(template.adapt([user("Hello"), assistant("", tool_calls=calls)]), TOOLS)
    text = whole[whole.index(parser.opening, whole.index("Hello")) :]
    assert parser.parse(text, TOOLS) == assistant("", tool_calls=calls)
    expected = assistant("Wait.", reasoning_content="Hm", tool_calls=calls)
    assert parser.parse(f"Hm\n</think>\n\nWait.\n{text}", TOOLS, "<think>\n") == expected
    cut = text[: text.index("Paulo")]
    for plain in (cut, "It is {warm}.", '{"name": "Ann"}'):
        assert parser.parse(plain, TOOLS) == assistant(plain)
    for _ in range(200):
        at = rng.randrange(len(text))
        garbled = parser.parse(text[:at] + text[at + rng.randint(1, 9) :], TOOLS)
        assert all(isinstance(call["function"]["arguments"], dict) for call in garbled.get("tool_calls", ()))


@pytest.mark.parametrize("name", ["gemma", "gemma4"])
def test_a_format_that_is_not_known_stays_text(name):
    _, parser = parser_of(name)
    assert not parser.reads_calls and parser.parse("<|tool_call>x") == assistant("<|tool_call>x")


ANALYSIS, FINAL = "<|channel|>analysis<|message|>Maybe {7}.<|end|><|start|>assistant", "<|channel|>final<|message|>42"
CALL = ' to=functions.get_weather<|channel|>commentary json<|message|>{"city": "Rome"}'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ANALYSIS + FINAL, assistant("42", reasoning_content="Maybe {7}.")),
        (FINAL, assistant("42")),
        (ANALYSIS.partition("<|end|>")[0], assistant("", reasoning_content="Maybe {7}.")),
        (ANALYSIS + CALL, assistant("", reasoning_content="Maybe {7}.", tool_calls=CALLS[1:])),
    ],
)
def test_gpt_oss_channels_are_read_whole_and_as_a_stream(text, expected):
    tokenizer, parser = parser_of("gptoss")
    assert parser.parse(text, TOOLS) == expected
    choice, ids = (
        ChatChoice(0, [], Showing(tokenizer), ChatReading(parser, TOOLS)),
        tokenizer.encode(text),
    )
    tokens = [SimpleNamespace(id=token, stops=False, last=at == len(ids)) for at, token in enumerate(ids, 1)]
    deltas = [choice.add(token)["delta"] for token in tokens]
    for field in ("content", "reasoning_content"):
        assert "".join(delta.get(field, "") for delta in deltas) == expected.get(field, "")
    assert ("tool_calls" in deltas[-1]) == ("tool_calls" in expected)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5"])
def test_gemmas_thought_channel_is_reasoning(name):
    parser = ResponseParser(Template(TextEncoder(stock_tokenizer(name)), {"enable_thinking": True}, datetime.now()))
    assert parser.parse("<|channel>thought\nred cat\n<channel|>42") == assistant("42", reasoning_content="red cat")


def written(tokenizer, parser, calls):
    """The calls as a model of that template writes them, up to its stop token."""
    template = Template(TextEncoder(tokenizer), {}, datetime.now())
    whole = template.render(template.adapt([user("Hello"), assistant("", tool_calls=calls)]), TOOLS)
    text = whole[whole.index(parser.opening, whole.index("Hello")) :]
    return re.sub(r"(<\|im_end\|>|<\|eot_id\|>|<\|endoftext\|>|</s>|<｜end▁of▁sentence｜>)\s*$", "", text)


def streamed(tokenizer, parser, text):
    choice = ChatChoice(0, [], Showing(tokenizer), ChatReading(parser, TOOLS))
    ids = tokenizer.encode(text, add_special_tokens=False)
    tokens = [SimpleNamespace(id=token, stops=False, last=at == len(ids)) for at, token in enumerate(ids, 1)]
    deltas = [choice.add(token)["delta"] for token in tokens]
    arguments = [json.loads(call["function"]["arguments"]) for call in deltas[-1].get("tool_calls", ())]
    return "".join(delta.get("content", "") for delta in deltas), arguments


@pytest.mark.parametrize("name", [*SEVERAL, "deepseekv3_v5", "olmo3_instruct", "llama3_1"])
def test_marks_in_arguments_and_text_around_calls_are_kept(name):
    tokenizer, parser = parser_of(name)
    marks = ["drop </think> tags", "<think>", "a </parameter> </arg_value> b", "</tool_call> f() </function>"]
    for city in [*marks, f"x {parser.opening}y z"]:
        calls = [{"type": "function", "function": {"name": "get_weather", "arguments": {"city": city}}}]
        text = written(tokenizer, parser, calls)
        assert parser.parse(text, TOOLS) == assistant("", tool_calls=calls)
        assert parser.parse(f"<think>Hm</think>{text}", TOOLS)["tool_calls"] == calls
        assert streamed(tokenizer, parser, text) == ("", [{"city": city}])
    text = written(tokenizer, parser, CALLS[1:])
    for after in [r"Then I give \boxed{4}.", "Then I wait (a bit)."]:
        assert parser.parse(f"First.\n{text}\n{after}", TOOLS) == assistant(f"First.\n{after}", tool_calls=CALLS[1:])
        assert streamed(tokenizer, parser, f"First.\n{text}\n{after}") == (f"First.\n{after}", ARGUMENTS[1:])
    assert parser.parse(f"{text}\nAnd again.\n{text}", TOOLS) == assistant("And again.", tool_calls=CALLS[1:] * 2)
    assert parser.parse("It ends at </think>, you see.", TOOLS) == assistant("It ends at </think>, you see.")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true", "true"),
        ({"oneOf": [{"type": "string"}, {"type": "number"}]}, "7", 7),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "1.0"}, "1.0", "1.0"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"$ref": "#/properties/x"}, "7", 7),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_tagged_value_has_the_type_of_its_schema(schema, text, value):
    found = typed_argument(text, "x", {"properties": {"x": schema}, "$defs": {"Code": {"type": "string"}}})
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"days": "4", "metric": "true", "hours": "[1, 2]"}, {"days": 4, "metric": True, "hours": [1, 2]}),
        ({"days": 4.0, "code": 7}, {"days": 4, "code": "7"}),
        ({"days": "four", "code": 1.5, "city": "7", "other": "4"}, None),
        ({"days": "4.5", "metric": 1, "code": None}, None),
    ],
)
def test_a_json_argument_takes_its_schemas_type_where_nothing_is_lost(given, expected):
    _, parser = parser_of("qwen3")
    text = f"<tool_call>\n{json.dumps({'name': 'get_weather', 'arguments': given})}\n</tool_call>"
    (call,) = parser.parse(text, TOOLS)["tool_calls"]
    assert json.dumps(call["function"]["arguments"]) == json.dumps(expected or given)
