import pytest

from truetune.errors import InputError
from truetune.inference.serving.requests import ChatRequest, read_request
from truetune.inference.serving.responses import chat_body


@pytest.mark.parametrize(("name", "key"), [("reasoning", "summary"), ("text", "tone")])
def test_an_option_that_a_chat_lacks_is_refused_by_name(name, key):
    with pytest.raises(InputError, match=f"{name}.{key} is not supported"):
        read_request(ChatRequest, chat_body({"input": "Hi", name: {key: "detailed"}}))


@pytest.mark.parametrize("summary", ["auto", None])
def test_a_summary_that_is_left_to_the_server_is_taken(summary):
    body = chat_body({"input": "Hi", "reasoning": {"effort": "low", "summary": summary}})
    assert read_request(ChatRequest, body).reasoning_effort == "low"


def test_an_image_keeps_its_detail_for_the_chat_to_judge():
    image = {"type": "input_image", "image_url": "data:,", "detail": "low"}
    (message,) = chat_body({"input": [{"role": "user", "content": [image]}]})["messages"]
    assert message["content"][0]["image_url"] == {"url": "data:,", "detail": "low"}
