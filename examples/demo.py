"""Teach a small chat model to talk like a pirate, and show its answers before and after.

The 48 chats in pirate.jsonl are model-written. None of the questions below is among them.
"""

from pathlib import Path

import truetune
from truetune import Chat
from truetune.console import printable, quiet_libraries

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of Italy?", "How can I sleep better?", "What is the moon?"]


def show_answers(heading: str, model: str | Path) -> None:
    print(f"\n{heading}")
    with quiet_libraries():
        chat = Chat(model)
        for question in QUESTIONS:
            answer = "".join(chat.stream([{"role": "user", "content": question}], max_new_tokens=40, temperature=0))
            print(f"  Q: {question}\n  A: {printable(' '.join(answer.split()))}")
    print(flush=True)


if __name__ == "__main__":
    show_answers("Before training", MODEL)
    result = truetune.train(
        model=MODEL,
        data=Path(__file__).with_name("pirate.jsonl"),
        lora_r=16,
        learning_rate=1e-3,
        batch_size=8,
        num_train_epochs=4,
        output_dir="runs/demo",
    )
    show_answers("After training", result.output_dir)
    print(f"Talk to it: .venv/bin/truetune chat {result.output_dir}")
