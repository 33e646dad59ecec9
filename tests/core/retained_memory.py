from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(values):
    storages = (x.untyped_storage() for x in tree_leaves(values) if isinstance(x, Tensor))
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def retained_bytes(function):
    """The memory that `function` allocates on behalf of tensors, and that its result holds."""
    made = {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            output, given = operation(*args, **(kwargs or {})), _storages((args, kwargs))
            made.update({s: size for s, size in _storages(output).items() if s not in given})
            return output

    with Watch():
        _held = function()
    return sum(size for storage, size in made.items() if not storage.expired())


def peak_bytes(function):
    """The most memory that the tensors which `function` allocates take at once."""
    made, peaks = {}, [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            output, given = operation(*args, **(kwargs or {})), _storages((args, kwargs))
            for storage in [storage for storage in made if storage.expired()]:
                del made[storage]
            made.update({s: size for s, size in _storages(output).items() if s not in given})
            peaks.append(sum(made.values()))
            return output

    with Watch():
        function()
    return max(peaks)
