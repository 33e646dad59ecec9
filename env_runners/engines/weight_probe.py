"""The few tokens that an engine samples from new weights, for the learner to check."""

import asyncio

import numpy as np

from env_runners.engines.requests import Request
from env_runners.engines.spec import EngineSpec
from env_runners.prompts.chat import Turn
from env_runners.records import Sampling, TokenPath, derive_seed

COMPLETIONS, TOKENS = 4, 8
# Tokens kept of a long prompt. Without the first, which take much attention, a model rounds badly.
HEAD, TAIL = 32, 96
FIRST_PROMPT = "Here is a short story about a lighthouse keeper. Once upon a time,"


def probe_requests(
    spec: EngineSpec, latest: list[int], version: int, temperature: float
) -> list[Request]:
    """Make requests from the text of the `latest` prompt: a model changes most on its task."""
    placeholders = spec.chat.stop_ids - spec.chat.eos_ids
    ids = [token for token in latest if token not in placeholders]
    ids = ids or spec.chat.begin(Turn(FIRST_PROMPT)).ids
    length = min(TOKENS, spec.context // 2)
    prompt = (ids[:HEAD] + ids[HEAD:][-TAIL:])[: spec.context - length]
    sampling = Sampling(length, temperature)  # with no filter, which would magnify rounding
    seeds = (derive_seed(version, number) for number in range(COMPLETIONS))
    return [Request(prompt, sampling, seed, asyncio.Future()) for seed in seeds]


def probe_path(request: Request) -> TokenPath:
    return TokenPath(
        np.array(request.ids),
        np.arange(len(request.prompt), len(request.ids)),
        np.array(request.completion.logprobs, np.float32),
        np.array(request.completion.versions),
        routes=request.completion.routes,
    )
