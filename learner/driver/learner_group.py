"""The driver's side of the learners."""

from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.rllib.core.learner.learner_group import LearnerGroup

from env_runners.weights.chunks import Chunk
from learner.config import GRPOConfig
from learner.core.tally import Summary, merge
from learner.core.update import Work
from learner.driver.cluster import Reservation
from learner.driver.faults import LearnerLost, raise_if_final, unwrap
from learner.monitoring.logs import activity
from learner.worker.learner import LearnerSpec


def fetch(chunk: Chunk | ray.ObjectRef) -> Chunk:
    return chunk if isinstance(chunk, Chunk) else ray.get(chunk)


class GRPOLearnerGroup(LearnerGroup):
    """Stops waiting when any rank fails. The others would wait for it until NCCL times out."""

    def __init__(self, config: GRPOConfig, spec: LearnerSpec, reservation: Reservation) -> None:
        activity.info("starting the learners")
        role = reservation.placement.learners
        extras = {name: n for name, n in role.request.items() if name not in ("CPU", "GPU")}
        config = config.replaced(
            num_learners=role.actors,
            num_cpus_per_learner=role.request["CPU"],
            num_gpus_per_learner=role.request.get("GPU", 0),
            custom_resources_per_learner=extras,
            learner_config_dict={"spec": spec},
        )
        module_spec = config.get_default_rl_module_spec()
        try:
            super().__init__(
                config=config, module_spec=module_spec, placement_group=reservation.group
            )
        except Exception as error:
            self.shutdown()
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> BaseException:
        raise_if_final(error, "learner")
        return error if self.is_local else LearnerLost(f"a learner failed: {unwrap(error)}")

    def call(self, method: str, *args: Any, each: Sequence[Any] | None = None) -> list[Any]:
        """Calls every rank with `args`, or else with its own item of `each`."""
        arguments = [args] * max(1, len(self)) if each is None else [(item,) for item in each]
        try:
            if self.is_local:
                return [getattr(self._learner, method)(*arguments[0])]
            ranks = zip(self._workers, arguments, strict=True)
            pending = answers = [getattr(rank, method).remote(*own) for rank, own in ranks]
            while pending:
                ready, pending = ray.wait(pending)
                ray.get(ready)
            return ray.get(answers)
        except Exception as error:
            if len(self) > 1:
                self.shutdown()  # The other ranks are stuck in a collective.
            if (explained := self._explained(error)) is error:
                raise
            raise explained from error

    def update(self, work: Sequence[Work], **kwargs: Any) -> dict[str, Summary]:
        activity.info("updating")
        return merge(self.call("update", each=work))

    def stream(self, kind: str, broadcast: bool = False, **options: Any) -> Iterator[Any]:
        """One chunk at a time: the next isn't made until the caller is done with this one."""
        self.call("open_stream", kind, options)
        while chunks := self.call("next_chunk", broadcast)[0]:
            yield chunks.pop()

    def read(self, kind: str, **options: Any) -> Iterator[Chunk]:
        """The same, brought to this process."""
        try:
            yield from map(fetch, self.stream(kind, **options))
        except RayError as error:
            raise self._explained(error) from error

    def load_state(self, chunks: Iterator[Chunk]) -> None:
        self.call("clear_optimizer")
        for chunk in chunks:
            self.call("load_state", chunk if self.is_local else ray.put(chunk))

    def shutdown(self) -> None:
        """RLlib's own waits on ranks that may hang, and removes the runners' placement group."""
        if getattr(self, "_is_shut_down", True):
            return
        self._is_shut_down = True
        if self._learner is not None and self._learner._is_built:
            self._learner.shutdown()
        if ray.is_initialized():
            for worker in self._workers or ():
                ray.kill(worker)
