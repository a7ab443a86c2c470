"""Grammars, against what each chat template prints and what the parser and jsonschema make of random walks."""

import json
from datetime import datetime

import jsonschema
import pytest
import torch

from tests.helpers.datakit import assistant, stock_tokenizer, user
from truetune.data.rendering.template import Template
from truetune.data.rendering.turns import Turns
from truetune.data.tokenizers.encoder import TextEncoder
from truetune.errors import InputError
from truetune.inference.grammars import AnswerForm, Grammars
from truetune.inference.steering import Rules, Steering
from truetune.inference.tool_calls import ResponseParser

SEVERAL = ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "glm4moe", "glm5", "mistral_medium_3_5", "lfm2_2_5"]
TEMPLATES = [*SEVERAL, "deepseekv3_v5", "olmo3_instruct", "llama3_1", "gptoss"]
BOUNDED = {
    "unit": {"$ref": "#/$defs/Unit"},
    "days": {"type": "integer", "minimum": 0, "maximum": 30},
    "hours": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 2},
}
UNITS = {"Unit": {"type": "string", "enum": ["celsius", "kelvin"]}}


def tool(name, properties, required=(), strict=True):
    parameters = {"type": "object", "properties": properties, "required": list(required), "$defs": UNITS}
    return {"name": name, "description": "W", "parameters": parameters, "strict": strict}


class Model:
    def __init__(self, name):
        self.tokenizer = stock_tokenizer(name)
        self.template = Template(TextEncoder(self.tokenizer), {}, datetime.now())
        self.parser = ResponseParser(self.template)
        endings = (self.template.closing, self.template.call_closing)
        self.stops = frozenset(self.template.encoder.encode(ending)[-1] for ending in endings if ending)
        self.grammars = Grammars(self.template, self.parser, self.stops)
        self.prompt = self.template.render(self.template.adapt([user("Hello")]), prompt=True)

    def steering(self, **form):
        return Steering(Rules(self.grammars.compile(AnswerForm(**form), self.prompt)), [], self.stops, 1)

    def allows(self, text="", calls=(), **form):
        """Whether the grammar lets the model write this answer, as training would have it."""
        answer = assistant(text)
        if calls:
            answer["tool_calls"] = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
        steering = self.steering(**form)
        written = Turns(self.template).texts([user("Hello"), answer], None)[1]
        for token in self.template.encoder.encode(written):
            logits = torch.zeros(len(self.tokenizer))
            steering.bend(logits)
            if logits[token] != 0 or steering.failure:
                return False
            steering.follow(token)
        return True

    def walk(self, seed, **form):
        steering = self.steering(**form)
        generator = torch.Generator().manual_seed(seed)
        ids = []
        while not self.stops.intersection(ids[-1:]):
            logits = torch.randn(len(self.tokenizer), generator=generator)
            logits[384:] += 2  # the template's marks, so that free text ends
            steering.bend(logits)
            assert steering.failure is None and len(ids) < 2000
            ids.append(int(logits.argmax()))
            steering.follow(ids[-1])
        return self.tokenizer.decode(ids[:-1])


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request):
    model = Model(request.param)
    model.writes_several = request.param in SEVERAL
    return model


def test_a_grammar_allows_what_the_template_writes_and_no_wrong_call(model):
    tools = [tool("get_weather", {"city": {"type": "string"}} | BOUNDED, ["city"]), tool("get", {})]
    right = ("get_weather", {"city": "São <Paulo>", "unit": "kelvin", "days": 3, "hours": [1, 2]})
    wrong = [("get_weather", {"days": 3}), ("get_weather", {"city": "a", "days": 31}), ("set", {})]
    for must_call in (True, False):
        form = {"tools": tools, "must_call": must_call}
        assert model.allows(calls=[right], **form)
        assert model.allows(calls=[("get", {})], **form)
        assert not any(model.allows(calls=[call], **form) for call in wrong)
        assert model.allows("No call.", **form) != must_call
        if model.writes_several:
            assert model.allows(calls=[right, ("get", {}), right], **form)
            assert not model.allows(calls=[right, right], one_call=True, **form)


def test_whatever_a_grammar_allows_is_read_as_valid_calls(model):
    function = tool("get_weather", BOUNDED, ["days"])
    for seed in range(4):
        text = model.walk(seed, tools=[function], must_call=True)
        message = model.parser.parse(text, [{"function": function}], model.prompt)
        assert message["content"] == "", text
        for call in message["tool_calls"]:
            jsonschema.validate(call["function"]["arguments"], function["parameters"])


def test_whatever_a_grammar_allows_is_json_of_the_schema_after_any_reasoning(model):
    schema = tool("", BOUNDED, ["days"])["parameters"] | {"additionalProperties": False}
    assert model.allows('{"days": 3}', schema=schema) and model.allows('{\n  "days":3\n}', schema=schema)
    assert not any(model.allows(f'{{"days":{blank * 50}3}}', schema=schema) for blank in " \n")
    for seed in range(3):
        message = model.parser.parse(model.walk(seed, schema=schema), None, model.prompt)
        jsonschema.validate(json.loads(message["content"]), schema)


def test_what_cannot_be_enforced_is_refused_where_the_request_is_strict():
    unique = {"type": "array", "uniqueItems": True}
    tagged = Model("qwen3_coder")
    with pytest.raises(InputError, match="uniqueItems"):
        tagged.steering(schema=unique)
    tagged.steering(schema=unique, is_strict=False)
    with pytest.raises(InputError, match="pattern cannot be enforced"):
        tagged.steering(tools=[tool("f", {"code": {"type": "string", "pattern": "^a$"}})])
