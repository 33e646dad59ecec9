"""Hands a request's grammar to vLLM's scheduler.

vLLM could compile one itself, but it would need a tokenizer, would begin again after a pause, and
wouldn't tell the learner its masks.
"""

from typing import Any

import numpy as np
import torch

from env_runners.engines.grammar import GrammarState


class _VllmGrammar:
    """As much of vLLM's `StructuredOutputGrammar` as decoding without speculation calls."""

    def __init__(self, state: GrammarState) -> None:
        self._state = state

    def fill_bitmask(self, bitmask: torch.Tensor, index: int) -> None:
        row, mask = bitmask.numpy()[index].view(np.uint8), self._state.mask()
        row[:] = np.frombuffer(mask.ljust(len(row), b"\0"), np.uint8, len(row))

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        for token in tokens:
            self._state.advance(token)
        return True

    def is_terminated(self) -> bool:
        return self._state.ended


def constrain(llm: Any, internal_id: str, state: GrammarState) -> None:
    """Attach a grammar to a request that has been added, but not yet scheduled."""
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.v1.structured_output.request import StructuredOutputRequest

    core, config = llm.engine_core.engine_core, llm.vllm_config
    if (manager := core.structured_output_manager)._grammar_bitmask is None:
        words = -(-config.model_config.get_vocab_size() // 32)
        shape = config.scheduler_config.max_num_seqs, words
        manager._grammar_bitmask = torch.empty(shape, dtype=torch.int32)
    own = StructuredOutputRequest(StructuredOutputsParams(json_object=True), _VllmGrammar(state))
    own.reasoning_ended = True  # The grammar has a place for any thought.
    core.scheduler.requests[internal_id].structured_output_request = own
