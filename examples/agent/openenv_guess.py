"""An OpenEnv environment (`pip install openenv`), and an agent that plays it. Rows are such as {"seed": 1}.

python examples/agent/openenv_guess.py &     # serves the environment on loopback
truetune train --model Qwen/Qwen3-0.6B --data seeds.jsonl --lora_r 16 --output_dir runs/guess \
    --agent examples/agent/openenv_guess.py:play
"""

import os
import random
import re

import uvicorn
from openai import AsyncOpenAI
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.generic_client import GenericEnvClient

GUESSES = 3


class Guess(Action):
    """What the model wrote."""

    text: str


class Hint(Observation):
    """What the model reads."""

    text: str


class GuessingGame(Environment):
    """A number from 1 to 7, which three guesses can always find."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **_):
        self._secret = random.Random(seed).randint(1, 7)
        self._guesses = 0
        return Hint(text="Guess my number, from 1 to 7.")

    def step(self, action, timeout_s=None, **_):
        self._guesses += 1
        digit = re.search(r"\d", action.text)
        if digit is None:
            hint = "Give a number."
        elif int(digit.group()) == self._secret:
            return Hint(text="Right.", reward=1.0, done=True)
        else:
            hint = "Higher." if int(digit.group()) < self._secret else "Lower."
        return Hint(text=hint, reward=0.0, done=self._guesses == GUESSES)

    @property
    def state(self):
        return State(step_count=self._guesses)


def make_app():
    """Return the environment's server, which has a session for each rollout that runs."""
    return create_fastapi_app(GuessingGame, Guess, Hint, max_concurrent_envs=256)


async def play(row, base_url, api_key, model):
    """Return the sum of one episode's rewards."""
    game_url = os.environ.get("GAME_URL", "http://127.0.0.1:8001")
    async with GenericEnvClient(base_url=game_url) as game, AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        result = await game.reset(seed=row["seed"])
        messages = []
        total = 0.0
        while not result.done:
            messages.append({"role": "user", "content": result.observation["text"]})
            answer = (await client.chat.completions.create(model=model, messages=messages)).choices[0].message.content
            messages.append({"role": "assistant", "content": answer})
            result = await game.step({"text": answer})
            total += result.reward
        return total


if __name__ == "__main__":
    uvicorn.run(make_app(), host="127.0.0.1", port=8001)
