"""An agent on the OpenAI Agents SDK (`pip install openai-agents`), with a tool. Its answer goes to `reward_funcs`.

truetune train --model Qwen/Qwen3-0.6B --data examples/sums.jsonl --lora_r 16 --output_dir runs/sdk \
    --agent examples/agent/agents_sdk.py:solve --reward_funcs examples/sums.py:correct
"""

from agents import Agent, MaxTurnsExceeded, ModelBehaviorError, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI


@function_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def solve(row, base_url, api_key, model):
    """Return the agent's last answer."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        agent = Agent(
            name="calculator",
            instructions="Use the tool, and give the result.",
            tools=[add],
            model=OpenAIResponsesModel(model, client),
        )
        try:
            return (await Runner.run(agent, row["prompt"], max_turns=4)).final_output
        except (MaxTurnsExceeded, ModelBehaviorError):  # the model's doing, so it should learn from it
            return ""
