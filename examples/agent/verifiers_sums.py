"""A `verifiers` 0.4 task of two turns, as an `agent_command`. So verifiers can have an environment of its own.

python -m venv .tools/verifiers && .tools/verifiers/bin/pip install "verifiers>=0.4,<0.5"
truetune train --model Qwen/Qwen3-0.6B --data examples/sums.jsonl --lora_r 16 --output_dir runs/verifiers \
    --agent_command ".tools/verifiers/bin/python examples/agent/verifiers_sums.py"
"""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

import verifiers.v1 as vf
from openai import AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire

__all__ = ["ChatHarness"]  # verifiers finds a harness by its module's name


class SumData(vf.TaskData):
    """A row of sums.jsonl."""

    answer: int


class SumTask(vf.Task[SumData]):
    """The model answers a sum, and is then asked for the bare number."""

    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return float(re.findall(r"\d+", trace.last_reply)[-1:] == [str(self.data.answer)])


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """Asks the model once a turn. The harnesses that come with verifiers download a program to do so."""

    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        if isinstance(data.prompt, str):
            messages = [{"role": "user", "content": data.prompt}]
        else:
            messages = [message_to_wire(message) for message in data.prompt]
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            await client.chat.completions.create(model=ctx.model, messages=messages)
        return vf.ProgramResult(0, "", "")


async def play(row):
    """Return the reward of one rollout."""
    # Left to their defaults, the client and the runtime are Prime Intellect's cloud.
    config = vf.AgentConfig(
        model="model",
        client=vf.EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY"),
        runtime=vf.SubprocessConfig(),
        harness={"id": Path(__file__).stem},
    )
    task = SumTask(SumData(prompt=row["prompt"], answer=row["answer"]))
    async with vf.Agent(config).interaction(task) as interaction:
        await interaction.turn()
        await interaction.turn("Give the number alone.")
    if not interaction.trace.ok:
        sys.exit(interaction.trace.errors[-1].message)
    return interaction.trace.reward


if __name__ == "__main__":
    print(json.dumps(asyncio.run(play(json.load(sys.stdin)))))
