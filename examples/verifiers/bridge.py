"""Runs in verifiers' Python. Prints the number of tasks, or plays one and prints its reward."""

import asyncio
import sys

from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.envs.single_agent.env import SingleAgentEnvConfig
from verifiers.v1.types import SamplingConfig
from verifiers.v1.utils.loaders import load_environment

# Any installed taskset's id will do. The `null` harness only chats, and so runs no code of the
# model's. With any other, choose a runtime that is a sandbox, such as `docker`.
CONFIG = {
    "taskset": {"id": "spelling"},
    "agent": {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}},
}


async def play(env, task, base_url):
    client = EvalClientConfig(base_url=base_url, api_key_var="POLICY_API_KEY")
    context = ModelContext(client=client, model="policy", sampling=SamplingConfig())
    async with env.serving():
        (slot,) = env.slots(task, 1)
        episode = await env.run_slot(slot, context)
    if not episode.ok:
        sys.exit(str(episode.last_error or episode.traces[0].errors))
    return float(episode.traces[0].reward)


env = load_environment(SingleAgentEnvConfig.model_validate(CONFIG))
tasks = list(env.taskset)
print(asyncio.run(play(env, tasks[int(sys.argv[1])], sys.argv[2])) if sys.argv[1:] else len(tasks))
