"""The training state that learners load, from a checkpoint or from memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from env_runners.weight_sync.chunks import Chunk
from learner.records import Progress, Shapes, StoredRecords
from rewards.base.errors import InputError


@dataclass(frozen=True)
class Snapshot:
    """A whole state that learners can be brought to: weights, Adam's state and progress."""

    origin: str
    progress: Progress
    shapes: Shapes
    chunks: Callable[..., Iterable[Chunk]]  # whole tensors; a checkpoint's also takes a Part
    dataset_fingerprint: str
    row_records: Callable[[], StoredRecords]

    def check_shapes(self, ours: Shapes) -> None:
        """Refuses a state whose trained parameters differ from the learners' own."""
        theirs = self.shapes
        if odd := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
            raise InputError(
                f"The state in {self.origin} is of another model: {odd[0]} is "
                f"{theirs.get(odd[0], 'absent')} there and {ours.get(odd[0], 'absent')} here. Use "
                "its model_id and its LoRA keys."
            )
