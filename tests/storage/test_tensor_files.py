import json
import random
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from env_runners.weight_sync.chunks import Chunk
from learner.core.parallel.data_parallel import WHOLE, rows_of
from learner.records import Progress
from learner.storage import tensor_files
from learner.storage.checkpoints import Checkpoint, PendingCheckpoint
from learner.storage.folder import Folder
from learner.storage.tensor_files import CorruptCheckpoint
from tests.runs import assert_equal


def rows(state, part):
    def own(tensor):
        taken = rows_of(len(tensor), part)
        return tensor[taken.start : taken.stop]

    return {name: own(tensor) if tensor.ndim else tensor for name, tensor in state.items()}


def written(path, shapes, ranks):
    state = {f"weights/{name}": torch.randn(shape) for name, shape in shapes.items()}
    state["step/a"] = torch.tensor(3.0)
    fields = {"shapes": shapes, "settings": {}, "dataset_fingerprint": ""}
    target, parts = (
        PendingCheckpoint.begin(Folder.at(path), Progress(), {}, **fields),
        [(r, ranks) for r in range(ranks)],
    )
    target.finish(
        target.write(index, part[0], Chunk([pair]), part)
        for part in parts
        for index, pair in enumerate(rows(state, part).items())
    )
    return state, Checkpoint.open(target.folder)


def read(checkpoint, part):
    return {name: tensor for chunk in checkpoint.chunks(part) for name, tensor in chunk.items()}


@pytest.mark.parametrize("seed", range(12))
def test_any_number_of_ranks_reads_what_any_other_wrote(tmp_path, seed):
    rng = random.Random(seed)
    shapes = {"a": [rng.randint(1, 20), 3], "b": [rng.randint(1, 4)], "c": [64, 1, 2]}
    state, checkpoint = written(tmp_path, shapes, rng.randint(1, 7))
    assert_equal(read(checkpoint, WHOLE), state)
    for rank in range(ranks := rng.randint(2, 7)):
        actual, expected = read(checkpoint, (rank, ranks)), rows(state, (rank, ranks))
        # A rank that has no row of a tensor needs nothing of it.
        needed = {name: t for name, t in expected.items() if t.ndim and t.numel()}
        assert_equal({name: t for name, t in actual.items() if t.ndim and t.numel()}, needed)
        assert not needed or actual["step/a"] == 3


def test_torchs_own_reader_opens_the_shards(tmp_path):
    from torch.distributed import checkpoint as dcp

    state, _ = written(tmp_path, {"a": [10, 3], "b": [7]}, 3)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    reader = dcp.HuggingFaceStorageReader(str(next(tmp_path.glob("tensors-*"))))
    dcp.load(loaded, storage_reader=reader, no_dist=True)
    assert_equal(loaded, state)


def test_a_shard_is_as_torchs_own_writer_made_it(tmp_path):
    """The stored checkpoint came from that writer, on two ranks."""

    def contents(path):
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        metadata["DCP_SHARDING_INFO"] = json.loads(metadata["DCP_SHARDING_INFO"])
        data = path.read_bytes()
        return metadata, data[8 + int.from_bytes(data[:8], "little") :]

    stored = Path(__file__).parents[1] / "stored/3/full/checkpoints/000002"
    checkpoint = Checkpoint.open(Folder.at(stored))
    for file in checkpoint.files:
        chunk = Chunk(tensor_files.load(checkpoint.folder, file))
        tensor_files.write(Folder.at(tmp_path), file.name, chunk, checkpoint.shapes, file.part)
        assert contents(tmp_path / file.name) == contents(stored / file.name)


def test_one_changed_bit_is_found(tmp_path):
    _, checkpoint = written(tmp_path, {"a": [10, 3]}, 2)
    file = tmp_path / checkpoint.files[1].name
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(CorruptCheckpoint, match=f"{file.name}: its checksum has changed"):
        checkpoint.verify()
