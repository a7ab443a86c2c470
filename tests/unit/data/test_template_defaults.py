"""A saved template's defaults, as transformers renders them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.datakit import TRL_TEMPLATES, system, user
from tests.helpers.tiny import CHATML, make_tokenizer
from truetune.data.rendering.template_defaults import TemplateDefaults, put_defaults, take_defaults
from truetune.notices import recorded_notices

PARTS_ONLY = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}{{ part['text'] }}{% endfor %};{% endfor %}"
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)
SHARED = make_tokenizer()


def with_template(template, defaults=None):
    SHARED.chat_template = template
    if defaults:
        put_defaults(SHARED, defaults)
    return SHARED


def render(tokenizer, *messages, **more):
    return tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True, **more)


@pytest.mark.parametrize("name", ["qwen3", "llama3", "gemma3", "gptoss", "phi3", "deepseekv3"])
def test_real_templates_render_as_if_the_defaults_were_given(name):
    template = (TRL_TEMPLATES / f"{name}.jinja").read_text()
    variables = {"enable_thinking": False, "reasoning_effort": "high", "bos_token": "<s>"}
    expected = render(with_template(template), system("Be brief."), user("red cat"), **variables)
    own = render(with_template(template), system("Sing."), user("red cat"), bos_token="<s>", reasoning_effort="low")
    saved = with_template(template, TemplateDefaults("Be brief.", variables))
    assert render(saved, user("red cat")) == expected
    assert render(saved, system("Sing."), user("red cat"), enable_thinking=True, reasoning_effort="low") == own


@given(st.text(min_size=1), VALUES, st.sampled_from(["", "\n\n", "  ", "\n {% if true %}x{% endif %}"]))
def test_any_text_and_value_come_back_as_they_were(prompt, value, opening):
    template = opening + CHATML + "{{ level | tojson }}"
    expected = render(with_template(template), system(prompt), user("cat"), level=value)
    saved = with_template(template, TemplateDefaults(prompt, {"level": value}))
    assert render(saved, user("cat")) == expected
    assert take_defaults(saved) == TemplateDefaults(prompt, {"level": value})
    assert saved.chat_template == template


@pytest.mark.parametrize("prompt", ["{{ 7 * 7 }} {% raw %} #}", "it's \\n", "a\n{#- End of the defaults. -#}\nb"])
def test_a_prompt_that_looks_like_jinja_stays_text(prompt):
    saved = with_template(CHATML, TemplateDefaults(prompt))
    assert f"system\n{prompt}<|im_end|>" in render(saved, user("cat"))
    assert take_defaults(saved).system_prompt == prompt


def test_new_defaults_replace_the_old_ones():
    saved = with_template(CHATML, TemplateDefaults("first", {"a": 1, "b": 1}))
    put_defaults(saved, TemplateDefaults("second", {"b": 2}))
    assert "first" not in saved.chat_template
    assert render(saved, user("cat")).count("system") == 1
    assert "system" not in render(saved, user("cat"), default_system_prompt="")
    assert take_defaults(saved) == TemplateDefaults("second", {"a": 1, "b": 2})


def test_a_template_that_reads_parts_gets_parts():
    question = {"role": "user", "content": [{"type": "text", "text": "cat"}]}
    assert render(with_template(PARTS_ONLY, TemplateDefaults("Be brief.")), question) == "system:Be brief.;user:cat;"


def test_each_named_template_gets_them():
    saved = with_template({"default": CHATML, "tool_use": "tools " + CHATML}, TemplateDefaults("Be brief."))
    assert render(saved, user("cat"), chat_template="tool_use").startswith("tools <|im_start|>system\nBe brief.")


def test_a_special_token_in_the_prompt_is_said():
    with recorded_notices() as notices:
        with_template(CHATML, TemplateDefaults("End with <|im_end|>"))
    assert [each.code for each in notices] == ["system_prompt_token"]
