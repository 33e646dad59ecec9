"""The Learner's methods that save and load its weights and optimizer state."""

from collections.abc import Callable
from typing import Any

import torch

from env_runners.weight_sync.chunks import Chunk
from learner.models import tensor_streams
from learner.storage.checkpoints import Checkpoint, PendingCheckpoint
from learner.storage.tensor_files import CorruptCheckpoint
from learner.worker.base_learner import BaseLearner
from learner.worker.checkpoint_saver import Saver


class CheckpointingMixin(BaseLearner):
    def build(self) -> None:
        super().build()
        ranks = max(1, self.config.num_learners)
        self._saver = Saver(self._learner_index, ranks, self.spec.sharded)

    def begin_save(self, target: PendingCheckpoint, then: Callable[[], None]) -> bool:
        module = self.own_module
        parameters, reference = tensor_streams.trained(module.model), module.warmed_reference
        return self._saver.begin(parameters, self.optimizer, reference, target, then)

    def saved(self, wait_s: float | None) -> bool | Exception:
        return self._saver.outcome(wait_s)

    def read_checkpoint(self, checkpoint: Checkpoint, loads: bool) -> Exception | None:
        """Loads this rank's rows, or only verifies a share of the files."""
        try:
            if not loads:
                checkpoint.verify(self._learner_index, self.config.num_learners)
                return None
            self.optimizer.reset()
            for chunk in checkpoint.chunks(self._saver.part):
                self._load_own_rows(chunk)
        except (CorruptCheckpoint, OSError) as error:
            return error  # Raised, it would count as this learner's failure, not the storage's.
        return None

    def state(self) -> tensor_streams.Named:
        module = self.own_module
        return tensor_streams.state(
            module.model, self.optimizer, self.ranks, module.warmed_reference
        )

    def _load_own_rows(self, chunk: Chunk) -> None:
        module = self.own_module
        tensor_streams.load_state(module.model, self.optimizer, chunk, module.warmed_reference)

    def load_state(self, chunk: Chunk, first: bool) -> None:
        """Loads a chunk of whole tensors from `state`."""
        if first:
            self.optimizer.reset()
        self._load_own_rows(tensor_streams.own_rows(self.own_module.model, chunk))

    def whole_state(self, components: Any, not_components: Any) -> dict[str, Any]:
        """Returns RLlib's `get_state` on the first rank, and nothing on the others."""
        if not self._reads_tensors:
            return {}
        state = self.get_state(components, not_components=not_components)
        return state if self._learner_index == 0 else {}

    def _get_optimizer_state(self) -> dict[str, Any]:
        own = (pair for pair in self.state() if not pair[0].startswith("weights/"))
        return tensor_streams.as_arrays(own)

    def _set_optimizer_state(self, state: dict[str, Any]) -> None:
        self.optimizer.reset()
        self.load_state(Chunk((n, torch.tensor(array)) for n, array in state.items()), first=False)
