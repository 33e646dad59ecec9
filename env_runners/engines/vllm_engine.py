"""vLLM, stepped from this process.

vLLM's own async engine lives in a child process. That one would run an unguarded user script
again, outlive a killed runner, and need every weight serialised once more.
"""

import gc
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import get_num_threads, set_num_threads  # By name: vLLM on a CPU replaces the latter.

from env_runners.engines import vllm_grammar, vllm_worker
from env_runners.engines.base import Engine
from env_runners.engines.requests import Request
from env_runners.engines.spec import EngineSpec
from env_runners.engines.vllm_config import engine_config, model_class
from env_runners.engines.vllm_lora import convert_adapter
from env_runners.models import experts, nf4
from env_runners.models.introspection import parts_beside_text
from env_runners.weight_sync import ipc, nccl
from env_runners.weight_sync.chunks import Chunk
from rewards.base.errors import InputError

# Engines in one process share vLLM's process groups, which shutting any one down would end.
_open: list[Any] = []


@cache
def _first_engines_threads() -> int:
    """Return the thread count that every CPU engine of this process must use to be correct.

    vLLM keeps its kernels for the life of a process, by shape alone, while the layout that it
    packs weights in also depends on the number of threads.
    """
    return get_num_threads()


class VllmEngine(Engine):
    takes_checkpoint_names = True

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        from vllm import LLMEngine, ModelRegistry

        self._skeleton = spec.model.skeleton()
        # Or a child process would import vLLM again, only to inspect the class.
        ModelRegistry.register_model(*model_class(self._skeleton.config))
        if not spec.gpus:
            set_num_threads(_first_engines_threads())
        self.llm = LLMEngine.from_vllm_config(engine_config(spec))
        _open.append(self.llm)
        if spec.model.four_bit:
            self._check_quantised()
        if spec.model.lora:
            spec.model.with_adapter(self._skeleton)
        self._routed_layers = list(experts.blocks(self._skeleton))
        self._final_routes: dict[str, np.ndarray] = {}
        self._expected: dict[str, list[int]] = {}  # the ids that prompts with images should become
        self._adapter: Any = None
        self._adapter_tensors = Chunk()
        self._adapter_ids = count(1)

    def _check_quantised(self) -> None:
        (theirs,) = self.llm.collective_rpc(vllm_worker.count_quantised)
        if theirs != (ours := nf4.count(self._skeleton)):
            raise InputError(
                f"load_in_4bit: vLLM quantises {theirs:,} of this model's weights and the learner "
                f"{ours:,}, so they would disagree. Set engine: transformers."
            )

    def _add(self, key: str, request: Request) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        sampling = request.sampling
        params = SamplingParams(
            max_tokens=request.tokens_left,
            temperature=min(sampling.temperature, 1.0),
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            seed=request.seed,
            logprobs=sampling.top_logprobs,
            ignore_eos=True,
            stop_token_ids=list(self.spec.chat.stop_ids),
            detokenize=False,
            skip_clone=True,
            output_kind=RequestOutputKind.DELTA,
            routed_experts_prompt_start=request.completion.routes.length,
        )
        # The constructor refuses more than 2, though the sampler takes any.
        params.temperature = sampling.temperature
        prompt: dict[str, Any] = {"prompt_token_ids": request.ids}
        if visual := request.visual:
            # vLLM expands placeholders itself, and would expand expanded ones again.
            prompt = {
                "prompt_token_ids": visual.compact + request.ids[visual.length :],
                "multi_modal_data": {"image": [picture.image for picture in visual.pictures]},
                "multi_modal_uuids": {"image": [str(picture.key) for picture in visual.pictures]},
            }
            self._expected[key] = request.ids
        internal_id = self.llm.add_request(key, prompt, params, lora_request=self._adapter)
        if request.grammar_state:
            vllm_grammar.constrain(self.llm, internal_id, request.grammar_state)

    def _step(self) -> Iterator[tuple[str, int, float]]:
        for output in self.llm.step():
            new = output.outputs[0]
            if new.finish_reason not in (None, "stop", "length"):
                raise RuntimeError(f"vLLM gave up on a request: {new.finish_reason}.")
            expected = self._expected.pop(output.request_id, None)
            if expected is not None and expected != list(output.prompt_token_ids):
                raise InputError(
                    "vLLM expands this model's image placeholders differently from its processor, "
                    "so the learner would train on other ids. Set engine: transformers."
                )
            if new.routed_experts is not None:
                self._final_routes[output.request_id] = new.routed_experts
            for token, logprobs in zip(new.token_ids, new.logprobs or (), strict=True):
                if (request := self._running[output.request_id]).sampling.top_logprobs:
                    others = {other: own.logprob for other, own in logprobs.items()}
                    request.completion.alternatives.append(others)
                yield output.request_id, token, logprobs[token].logprob

    def _routes(self, key: str) -> list[np.ndarray]:
        """Read routes from vLLM's state. Its outputs have them only when it ends a request."""
        outputs = self.llm.output_processor
        states = (outputs.request_states[own] for own in outputs.external_req_ids.get(key, ()))
        pieces = [piece for state in states for piece in state.routed_experts_chunks]
        pieces += [self._final_routes[key]] if key in self._final_routes else []
        return [np.concatenate(pieces)[:, self._routed_layers]] if pieces else []

    def _remove(self, keys: list[str]) -> None:
        self.llm.abort_request(keys)
        for key in keys:
            self._expected.pop(key, None)
            self._final_routes.pop(key, None)

    def pause(self) -> None:
        super().pause()
        if not self._asleep:
            self.llm.step()  # On GPUs vLLM runs one batch ahead, which must end first.

    def join(self, group: nccl.Rendezvous, first_rank: int) -> None:
        """Join the NCCL group, after which `load_weights` also takes announcements."""
        self.llm.collective_rpc(vllm_worker.join, args=(group, first_rank))

    def gpu_ids(self) -> list[str]:
        return list(self.llm.collective_rpc(vllm_worker.gpu_id))

    def try_handles(self, handles: dict[str, ipc.Handle]) -> str | None:
        """Have each worker open its GPU's trial chunk. Return the first error, if any."""
        errors = self.llm.collective_rpc(vllm_worker.try_handle, args=(handles,))
        return next((error for error in errors if error is not None), None)

    def take_handles(self, handles: dict[str, ipc.Handle], first: bool) -> None:
        """Load a chunk that lies on each worker's GPU. Its senders may free it afterwards."""
        if first:
            self.begin_weights()
        for corrupted in self.llm.collective_rpc(vllm_worker.load_handle, args=(handles,)):
            if corrupted:
                raise InputError(
                    f"CUDA IPC corrupted {corrupted[0]}: the engine's checksum differs from the "
                    "learner's. Set weight_transport: object_store."
                )

    def _begin_weights(self) -> None:
        self._adapter_tensors = Chunk()
        if not self.spec.model.lora:
            self.llm.collective_rpc(vllm_worker.begin)

    def load_weights(self, chunk: Chunk) -> None:
        if self.spec.model.lora:
            if isinstance(chunk, nccl.Announcement):
                chunk = self.llm.collective_rpc(vllm_worker.receive, args=(chunk,))[0]
            self._adapter_tensors.update({n: t.cpu() for n, t in chunk.items()})
        else:
            self.llm.collective_rpc(vllm_worker.load, args=(chunk,))

    def _finish_weights(self) -> set[str]:
        missing: Iterable[set[str]] = []
        if self.spec.model.lora:
            self._swap_adapter(self.spec.model.lora)
        else:
            missing = self.llm.collective_rpc(vllm_worker.finish)
        if self.spec.images:
            self.llm.reset_encoder_cache()
        if not self.llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM kept its prefix cache, which belongs to older weights.")
        return set().union(*missing)

    def _swap_adapter(self, lora: dict[str, Any]) -> None:
        """Load the new adapter. vLLM needs a folder, and a new id for each version."""
        from vllm.lora.request import LoRARequest

        self._drop_adapter()
        folder, number = Path(tempfile.mkdtemp(prefix="cohort-adapter-")), next(self._adapter_ids)
        tensors = convert_adapter(self._skeleton, self._adapter_tensors)
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(lora))
        self._adapter = LoRARequest(str(number), number, str(folder), is_3d_lora_weight=True)
        self.llm.add_lora(self._adapter)
        self.llm.collective_rpc(vllm_worker.merge_bypassed, args=(number,))
        unseen = [] if self.spec.images else parts_beside_text(self._skeleton)
        for name in self.llm.collective_rpc(vllm_worker.unapplied, args=(number,))[0]:
            if not set(unseen) & set(name.split(".")):
                raise InputError(
                    f"vLLM would ignore the adapter on {name}. Leave that out of "
                    "lora_target_modules, or set engine: transformers."
                )

    def _drop_adapter(self) -> None:
        if self._adapter is not None:
            self.llm.remove_lora(self._adapter.lora_int_id)
            shutil.rmtree(self._adapter.lora_path)
            self._adapter = None

    def _sleep(self) -> None:
        # Level 2 discards the weights, which is right only if all of them will be sent again.
        self.llm.sleep(level=1 if self.spec.model.lora else 2)

    def _wake(self, part: str) -> None:
        self.llm.wake_up([part])

    def close(self) -> None:
        if self._adapter is not None:
            shutil.rmtree(self._adapter.lora_path)
        _open.remove(self.llm)
        _shut_down(self.llm, is_last=not _open)
        del self.llm
        gc.unfreeze()  # vLLM freezes all that it has made, and its model is full of cycles.
        gc.collect()
        torch.cuda.empty_cache()


def _shut_down(llm: Any, is_last: bool) -> None:
    """Remove vLLM's global references to an engine, and spare what other engines share."""
    from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

    model = llm._get_driver_model_for_cleanup()  # None if the workers are other processes
    # After a reload, these entries refer to their own weak keys, and so keep all the weights.
    for layer in () if model is None else model.modules():
        LAYERWISE_INFO.pop(layer, None)
    if is_last:
        llm.engine_core.shutdown()
        return
    llm.engine_core._finalizer.detach()  # It holds the engine, and would end the process groups.
    llm.vllm_config.compilation_config.static_forward_context.clear()
    if model is None:
        llm.model_executor.shutdown()
