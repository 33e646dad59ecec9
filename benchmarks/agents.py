"""What an agent of 20 calls with a growing history costs: at the endpoint, and in the update.

Both go through the real endpoint, whose engine answers at once with a fixed text.
"""

import argparse
import asyncio
import http.client
import json
import random
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import numpy as np
import torch

from benchmarks.padded import padded_update
from benchmarks.timing import in_turns, print_table, seconds, spread
from benchmarks.update import LR, tree_update
from env_runners.episodes.agents.call_tree import History
from env_runners.episodes.agents.chat_setup import ChatSetups
from env_runners.episodes.agents.endpoint import Endpoint
from env_runners.episodes.agents.session import Session
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.prompts.chat import Chat
from env_runners.records import Sampling
from learner.cli.mock_engine import MockEngine
from learner.core.forward import tree_attention
from learner.core.samples import Sample
from learner.models.model_info import ModelSource, inspect_model
from learner.settings.validation import Settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).parents[1] / "examples" / "tools.jinja"
CALLS = 20
TOOL = {"name": "look", "description": "Looks a word up."}
CALL = '<tool_call>{"name": "look", "arguments": {"word": "next"}}</tool_call><|im_end|>'
WORDS = ["the", "of", "river", "number", "house", "between", "light", "and", "found", "small"]


def _chat_turn(reply: dict, result: str) -> list[dict]:
    message = reply["choices"][0]["message"]
    call_id = message["tool_calls"][0]["id"]
    return [message, {"role": "tool", "tool_call_id": call_id, "content": result}]


def _responses_turn(reply: dict, result: str) -> list[dict]:
    (call,) = reply["output"]
    return [call, {"type": "function_call_output", "call_id": call["call_id"], "output": result}]


def _messages_turn(reply: dict, result: str) -> list[dict]:
    block = {"type": "tool_result", "tool_use_id": reply["content"][0]["id"], "content": result}
    own = {"role": "assistant", "content": reply["content"]}
    return [own, {"role": "user", "content": [block]}]


# By its path: an API's key for the history, its form of the tool, and what a call adds.
APIS = {
    "chat/completions": ("messages", {"type": "function", "function": TOOL}, _chat_turn),
    "responses": ("input", {"type": "function", **TOOL}, _responses_turn),
    "messages": ("messages", TOOL, _messages_turn),
}


def converse(base_url: str, key: str, words: int, api: str) -> dict[str, float]:
    """On a bare client, whose own time is next to nothing. The last call's is what counts."""
    rng, (history, tool, turn) = random.Random(key), APIS[api]
    with closing(http.client.HTTPConnection(urlsplit(base_url).netloc)) as connection:

        def ask(messages: list[dict]) -> tuple[dict, float]:
            body, replies = json.dumps({history: messages, "tools": [tool]}).encode(), []

            def call() -> None:
                connection.request("POST", f"/v1/{api}", body, {"Authorization": f"Bearer {key}"})
                replies.append(connection.getresponse().read())

            taken = seconds(call)
            return json.loads(replies[0]), 1000 * taken

        messages: list[dict] = [{"role": "user", "content": " ".join(rng.choices(WORDS, k=words))}]
        for _ in range(CALLS):
            reply, continued = ask(messages)
            messages += turn(reply, " ".join(rng.choices(WORDS, k=words)))
        _, rewritten = ask([{"role": "user", "content": "Begin."}, *messages[1:-2]])
    tokens = reply["usage"].get("prompt_tokens") or reply["usage"]["input_tokens"]
    return {"tokens": tokens, "Goes on, ms": continued, "Rewrites, ms": rewritten}


async def run_episodes(
    chat: Chat, episodes: int, words: int, api: str = "chat/completions"
) -> list[tuple[History, dict[str, float]]]:
    config, results = EpisodeConfig(chat, [], 1, 1, 100_000, max_turns=CALLS + 1), []
    setup = ChatSetups(chat)
    with closing(Endpoint()) as endpoint:
        for seed in range(episodes):
            session = Session(config, setup, MockEngine(chat, CALL), Sampling(64), seed, {})
            with endpoint.serving(session) as key:
                timings = await asyncio.to_thread(converse, endpoint.base_url, key, words, api)
            results.append((session.history, timings))
    return results


def endpoint_row(chat: Chat, api: str) -> dict[str, str]:
    timings = [own for _, own in asyncio.run(run_episodes(chat, 31, 380, api))[1:]]
    times = {
        kind: spread([own[kind] for own in timings]) for kind in ("Goes on, ms", "Rewrites, ms")
    }
    return {"API": api, "Tokens of history": f"{timings[0]['tokens']:,}", **times}


def _sample(ids: np.ndarray, trained: np.ndarray, group: int) -> Sample:
    ones = np.ones(len(trained))
    return Sample(ids, trained, 0 * ones, ones > 0, ones, ones / 1000, group)


def update_rows(
    source: ModelSource, episodes: int, words: int, rounds: int
) -> list[dict[str, str]]:
    together, alone = [], []
    for group, (history, _) in enumerate(asyncio.run(run_episodes(source.chat, episodes, words))):
        history.exchanges.pop()  # the rewritten one
        together += [_sample(path.ids, path.sampled, group) for path in history.paths()]
        for one in history.exchanges:
            ids = np.array(one.continued(one.prompt).ids)
            alone.append(_sample(ids, np.arange(len(one.prompt.ids), len(ids)), group))
    gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if gpu else torch.float32
    model = source.spec.load(torch.float32).to("cuda:0" if gpu else "cpu")
    own = model.config._attn_implementation
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    # On a CPU the padded loop is fastest with one sequence at a time.
    padded = partial(padded_update, model, optimizer, alone, 16_384 if gpu else 1, dtype)
    ours = partial(tree_update(model, dtype, 16_384, optimizer), together)

    def turn(implementation: str, step: partial) -> float:
        model.set_attn_implementation(implementation)
        return seconds(lambda: (step(), torch.get_device_module(model.device).synchronize()))

    ways = {
        "Each call alone": (own, padded, alone),
        "Cohort": (tree_attention.NAME, ours, together),
    }
    taken = in_turns({way: partial(turn, *how[:2]) for way, how in ways.items()}, rounds)
    return [
        {
            "Update": way,
            "Tokens computed": f"{sum(len(sample.inputs) for sample in samples):,}",
            "Seconds": spread(taken[way]),
            "Speed-up": f"{median(taken['Each call alone']) / median(taken[way]):.1f}",
        }
        for way, (*_, samples) in ways.items()
    ]


def main() -> None:
    parser, gpu = argparse.ArgumentParser(description=__doc__), torch.cuda.is_available()
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--episodes", type=int, default=8 if gpu else 1)
    parser.add_argument("--words", type=int, default=360 if gpu else 20, help="in a tool's result")
    options = parser.parse_args()
    source = inspect_model(Settings(model_id=MODEL, chat_template=str(TEMPLATE)))
    print_table([endpoint_row(source.chat, api) for api in APIS])
    print_table(update_rows(source, options.episodes, options.words, options.rounds))


if __name__ == "__main__":
    main()
