"""Drives a real engine, beside the model that it should agree with."""

import asyncio

import numpy as np
import torch

from env_runners.engines.selection import ENGINES, choose_engine
from env_runners.engines.spec import EngineSpec
from env_runners.records import Sampling
from env_runners.weight_sync.chunks import chunked
from learner.models import lora, tensor_streams
from learner.models.model_info import inspect_model
from learner.settings.validation import Settings
from tests import tiny
from tests.runs import SMALL_CACHE


class Rig:
    def __init__(self, name, folder, gpus=0, args=(), **keys):
        source = inspect_model(Settings(model_id=folder, **{"precision": "fp32"} | keys))
        options = {
            "memory_share": 0.3,
            "args": (SMALL_CACHE if name == "vllm" and not gpus else {}) | dict(args),
            "images": source.chat.vision is not None,
        }
        spec = EngineSpec(source.spec, source.chat, 400, name, gpus, bool(gpus), **options)
        self.engine = ENGINES[choose_engine(spec)[0]](spec)
        self.chat, self.spec = source.chat, source.spec
        self.model = source.spec.load(torch.float32)
        if source.spec.lora:
            lora.attach(self.model, source.spec, with_reference=False)
        self.version = 0

    def tensors(self):
        if self.spec.lora:
            return dict(tensor_streams.adapter(self.model))
        names = self.engine.takes_checkpoint_names
        return dict(tensor_streams.weights(self.model, self.engine.dtype, names))

    def send(self, tensors=None):
        self.version += 1
        self.engine.begin_weights()
        for chunk in chunked((tensors or self.tensors()).items(), limit=20_000):
            self.engine.load_weights(chunk)
        self.engine.finish_weights(self.version)

    @torch.no_grad()
    def scramble(self, seed):
        """An update as large as can be."""
        torch.manual_seed(seed)
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                parameter.normal_(1.0 if "norm" in name or "ln_" in name else 0.0, 0.1)
        self.send()

    @torch.no_grad()
    def fix_logits(self, logits):
        """Makes an untied Llama give these logits, by id, whatever it reads."""
        for name, parameter in self.model.named_parameters():
            parameter.fill_(1.0 if "embed" in name or "norm" in name else 0.0)
        head = self.model.lm_head.weight
        head.fill_(-200 / head.shape[1])
        for token, logit in logits.items():
            head[token] = logit / head.shape[1]
        self.send()

    def generate(self, prompts, seed=0, **sampling):
        async def run():
            options = Sampling(**{"max_tokens": 12} | sampling)
            calls = (
                self.engine.generate(p, options, seed * 1000 + i) for i, p in enumerate(prompts)
            )
            return await asyncio.gather(*calls)

        return asyncio.run(run())

    @torch.no_grad()
    def gap(self, prompts, temperature=0.8, **sampling):
        """The largest difference between the engine's log-probs and the model's own."""
        gaps = []
        for prompt, reply in zip(
            prompts, self.generate(prompts, temperature=temperature, **sampling), strict=True
        ):
            sampled = np.arange(len(reply.ids)) + len(prompt)
            own = tiny.own_logprobs(self.model, prompt + reply.ids, sampled, temperature)
            gaps.append((own - torch.tensor(reply.logprobs)).abs().max().item())
        return max(gaps)


def random_prompts(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(4, 260, length).tolist() for length in lengths]
