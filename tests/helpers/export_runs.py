"""A plugin with the finished run that several test files share. PYTEST_DONT_REWRITE"""

import pytest

import truetune
from tests.helpers.tiny import make_model, make_tokenizer, write_jsonl

# A turn ends in a token that is not the tokenizer's EOS, as in Gemma.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SECRET = "the private <b>river</b>"
EXCHANGES = [("red cat", "the dog sleeps"), ("again", "a café bird")]


def conversation(count):
    roles = ("user", "assistant")
    messages = [{"role": role, "content": text} for pair in EXCHANGES for role, text in zip(roles, pair, strict=True)]
    return messages[:count]


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A run that knows EXCHANGES by heart, and answers "again" otherwise when it comes first."""
    folder = tmp_path_factory.mktemp("talker")
    make_model(eos_token_id=0, max_position_embeddings=128).save_pretrained(folder / "base")
    make_tokenizer(chat=False).save_pretrained(folder / "base")
    (folder / "turns.jinja").write_text(TEMPLATE)
    alone = [{"role": "user", "content": "again"}, {"role": "assistant", "content": "quick"}]
    data = write_jsonl(folder / "rows.jsonl", [{"messages": conversation(4)}, {"messages": alone}])
    settings = {"model": folder / "base", "data": data, "eval_data": data, "chat_template": folder / "turns.jinja"}
    settings |= {"max_steps": 60, "eval_steps": 30, "batch_size": 2, "learning_rate": 0.02, "precision": "fp32"}
    truetune.train(
        **settings, output_dir=folder / "run", sample_prompts=[SECRET], sample_max_new_tokens=4, save_steps=60
    )
    return folder / "run"
