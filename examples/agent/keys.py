"""An agent on the plain `openai` client. It follows a key from hand to hand, in three turns.

    truetune train examples/agent/keys.yaml

It also runs as a program, with `--agent_command "python examples/agent/keys.py"`.
"""

import json
import re
import sys

from openai import OpenAI

NAMES = "Anna|Ben|Carl|Dora|Emma|Fred|Gina|Hugo"


def find_key(row, base_url=None, api_key=None, model="model"):
    """Return the share of the turns that went right. The agent asks the first person whom the model names."""
    first, second, third = row["people"]
    turns = [
        (f"{first} gave the key to {second}. Who has it?", NAMES, second),
        (f"{third} took it from {second}. Who has it?", NAMES, third),
        (f"{third} left it in the {row['place']}. Where is it?", row["place"], row["place"]),
    ]
    messages = [{"role": "system", "content": "Find the key."}]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for done, (news, pattern, wanted) in enumerate(turns):
            messages.append({"role": "user", "content": news})
            answer = client.chat.completions.create(model=model, messages=messages).choices[0].message.content
            if re.findall(pattern, answer)[:1] != [wanted]:
                return done / len(turns)
            messages.append({"role": "assistant", "content": answer})
    return 1.0


if __name__ == "__main__":
    print(json.dumps(find_key(json.load(sys.stdin))))
