"""An iteration's metrics, kept in RLlib's MetricsLogger beside whatever callbacks log there."""

from collections.abc import Mapping
from typing import Any

from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.metrics.stats import ItemStats


class _Latest(ItemStats):
    """A value that outlasts `compile`, so that `peek` works between iterations."""

    def reduce(self, compile: bool = True) -> Any:
        return self.peek(compile)


class Metrics:
    def __init__(self, logger: MetricsLogger) -> None:
        self.logger = logger
        logger.stats_cls_lookup = logger.stats_cls_lookup | {"latest": _Latest}
        self._keys: dict[tuple[str, ...], None] = {}

    def clear(self) -> None:
        """Deletes the last iteration's metrics, so that none goes stale in the next."""
        while self._keys:
            self.logger.delete(self._keys.popitem()[0], key_error=False)

    def log(self, metrics: Mapping[str, Any], *under: str) -> None:
        for name, value in metrics.items():
            if isinstance(value, Mapping):
                self.log(value, *under, name)
            else:
                self._keys[*under, name] = None
                self.logger.log_value((*under, name), value, reduce="latest")

    def timed(self, name: str) -> Any:
        self._keys[name,] = None
        return self.logger.log_time(name, reduce="latest")

    def latest(self) -> dict[str, Any]:
        """Returns the metrics under flat names, as metrics.jsonl has them."""
        return {"/".join(key): self.logger.peek(key) for key in self._keys}

    def result(self) -> dict[str, Any]:
        return {name: value for name, value in self.logger.compile().items() if value != {}}
