"""What constrained decoding adds to a whole step: one agent's call, with a schema and without.

Both kinds of reply run into the token limit, so that the steps have as many tokens.
"""

import argparse
import random
from statistics import median
from typing import Any

from openai import OpenAI

from benchmarks.timing import print_table, seconds, spread
from learner import GRPOConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "List twenty people, each with a name, an age and a long life story."
FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}}
PERSON = {"type": "object", "properties": FIELDS, "required": [*FIELDS]}
SCHEMA = {"name": "people", "schema": {"type": "array", "items": PERSON, "minItems": 20}}


def ask(**options: Any) -> float:
    messages = [{"role": "user", "content": QUESTION}]
    reply = OpenAI().chat.completions.create(model="policy", messages=messages, **options)
    return random.Random(reply.choices[0].message.content).random()


def free() -> float:
    return ask()


def constrained() -> float:
    return ask(response_format={"type": "json_schema", "json_schema": SCHEMA})


def steps(agent: Any, engine: str, rounds: int) -> tuple[list[float], float]:
    """Return each step's seconds, after a first one, and the mean tokens of a reply."""
    keys = {"prompts_per_iteration": 4, "num_generations": 8, "max_completion_length": 64}
    keys |= {"model_id": MODEL, "agent": agent, "engine": engine, "iterations": rounds + 1}
    algorithm, results = GRPOConfig().training(**keys, lr=1e-8, output_dir=None).build_algo(), []
    try:
        taken = [seconds(lambda: results.append(algorithm.train())) for _ in range(rounds + 1)]
    finally:
        algorithm.stop()
    return taken[1:], median(result["completions/mean_length"] for result in results)


def row(engine: str, rounds: int) -> dict[str, str]:
    (plain, tokens), (masked, own) = (steps(agent, engine, rounds) for agent in (free, constrained))
    return {
        "Engine": engine,
        "Free, s": spread(plain),
        "With the schema, s": spread(masked),
        "Ratio": f"{median(masked) / median(plain):.2f}",
        "Tokens in a reply": f"{tokens:.0f} and {own:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--engines", nargs="+", default=["transformers", "vllm"])
    options = parser.parse_args()
    print_table([row(engine, options.rounds) for engine in options.engines])


if __name__ == "__main__":
    main()
