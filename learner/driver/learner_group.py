"""The driver's handle on the learners."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import ray
import torch
from ray.exceptions import RayError
from ray.rllib.core import COMPONENT_LEARNER, DEFAULT_MODULE_ID
from ray.rllib.core.learner.learner_group import LearnerGroup

from env_runners.records import TokenPath
from env_runners.weight_sync.chunks import Chunk
from learner.config import GRPOConfig
from learner.core.metric_accumulator import Stats, merge_stats
from learner.core.metrics import TEACHER_KL
from learner.core.objective.logprob_gaps import GapError, Gaps
from learner.core.oom_errors import CollectiveOOM
from learner.driver.cluster import Reservation
from learner.driver.dispatcher import POLL_S
from learner.driver.faults import GroupsLost, LearnerLost, raise_if_final, refusal, unwrap
from learner.learner_spec import LearnerSpec
from learner.models import tensor_streams
from learner.models.stochastic_rounding import Precisions
from learner.monitoring.logs import activity
from learner.records import LearnerAssignment
from learner.worker.learner import STATS, GRPOLearner, LossError
from learner.worker.runner_fanout import SyncResult
from learner.worker.weight_streaming import Select, adapter_in

P = ParamSpec("P")
T = TypeVar("T")


class GRPOLearnerGroup(LearnerGroup):
    """Calls all ranks together, and stops when one fails, rather than at NCCL's time-out."""

    context_size = 1
    _met: Mapping[int, Any] = MappingProxyType({})  # the runners whose handles the first rank has

    def __init__(self, config: GRPOConfig, spec: LearnerSpec, reservation: Reservation) -> None:
        activity.info("starting the learners")
        self._spec, role = spec, reservation.placement.learners
        extras = dict(role.request)
        config = config.replaced(
            num_learners=role.actors,
            num_cpus_per_learner=extras.pop("CPU"),
            num_gpus_per_learner=extras.pop("GPU", 0),
            custom_resources_per_learner=extras,
            learner_config_dict={"spec": spec},
        )
        module = config.get_default_rl_module_spec()
        try:
            super().__init__(config=config, module_spec=module, placement_group=reservation.group)
        except Exception as error:
            self.shutdown()
            self._fail(error)
        self.info = self.call(GRPOLearner.describe)[0]
        self.context_size, *larger = spec.context_sizes
        self._larger_sizes = larger if self.info.splits else []

    @property
    def data_ranks(self) -> int:
        """How many parts a batch is split into. Learners that share their tokens get one part."""
        return max(1, len(self)) // self.context_size

    def _for_each_rank(self, parts: Sequence[T]) -> list[T]:
        return [part for part in parts for _ in range(self.context_size)]

    def share_more(self) -> bool:
        """Has more learners share each micro-batch. Returns False if no more can."""
        if not self._larger_sizes:
            return False
        self.context_size = self._larger_sizes.pop(0)
        self.call(GRPOLearner.share_tokens, self.context_size)
        return True

    def _fail(self, error: Exception) -> NoReturn:
        raise_if_final(error, "learner")
        if self.is_local:
            raise error
        raise LearnerLost(f"a learner failed: {unwrap(error)}") from error

    def call(
        self, method: Callable[Concatenate[GRPOLearner, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Calls every rank alike, and returns their answers."""
        return self._begin(method, [args] * max(1, len(self)), kwargs)()

    def _begin(
        self,
        method: Callable[..., T],
        each: list[Any],
        kwargs: dict[str, Any],
        while_waiting: Callable[[], None] = lambda: None,
    ) -> Callable[[], list[T]]:
        """Calls each rank with its own arguments. Returns a function that waits for the results."""
        ranks = () if self.is_local else zip(self._workers, each, strict=True)
        answers = [getattr(rank, method.__name__).remote(*own, **kwargs) for rank, own in ranks]

        def finish() -> list[T]:
            try:
                if self.is_local:
                    return [getattr(self._learner, method.__name__)(*each[0], **kwargs)]
                pending = answers
                while pending:
                    ready, pending = ray.wait(pending, num_returns=len(pending), timeout=POLL_S)
                    ray.get(ready)
                    while_waiting()
                return ray.get(answers)
            except Exception as error:
                # All ranks raise these together, and can still write a checkpoint.
                if len(self) > 1 and not isinstance(
                    unwrap(error), GapError | LossError | CollectiveOOM
                ):
                    self.shutdown()  # The other ranks are stuck in a collective.
                self._fail(error)

        return finish

    def receive(self, assignments: Sequence[LearnerAssignment]) -> None:
        """Has each rank fetch its groups. No weight changes, so a failure costs only sampling."""
        each = [(own,) for own in self._for_each_rank(assignments)]
        failures = self._begin(GRPOLearner.receive, each, {})()
        if failure := next(filter(None, failures), None):
            raise GroupsLost(f"sampled groups were lost: {failure}")

    def update(
        self,
        check: Callable[[Gaps], None],
        probes: Mapping[int, Sequence[TokenPath]],
        while_waiting: Callable[[], None],
    ) -> tuple[dict[str, Stats], list[dict[str, Any]]]:
        """Trains on the received groups. Returns merged stats, and each rank's other metrics."""
        activity.info("updating")
        ranks, pairs = self.data_ranks, list(probes.items())
        each = [(check, dict(pairs[rank::ranks]) if pairs else None) for rank in range(ranks)]
        logged = self._begin(
            GRPOLearner.update_received, self._for_each_rank(each), {}, while_waiting
        )()
        stats = [own.pop(STATS) for own in logged]
        return merge_stats(stats[:: self.context_size]), logged

    def teacher_kl(self) -> dict[str, float]:
        """The KL to the teacher on the received groups. Empty if no token has a finite one."""
        activity.info("comparing with the teacher")
        summary = merge_stats(self.call(GRPOLearner.compare_with_teacher)).get(TEACHER_KL)
        return {TEACHER_KL: summary.mean} if summary and summary.finite else {}

    def ask(self, question: Callable[[], bool]) -> list[bool]:
        """Calls a function in each rank's process."""
        return self.call(GRPOLearner.ask, question)

    def holds(self, version: int) -> bool:
        """Whether all ranks still hold this version's weights and optimizer state."""
        return not self._is_shut_down and set(self.call(GRPOLearner.version)) == {version}

    def push(
        self, runners: Mapping[int, Any], method: Callable[..., SyncResult], *args: Any
    ) -> SyncResult:
        """Has the learners send weights to runner actors, which the first of them calls itself."""
        if new := {slot: one for slot, one in runners.items() if self._met.get(slot) is not one}:
            self._begin(GRPOLearner.meet_runners, [(new,)] + [({},)] * (len(self) - 1), {})()
            self._met = {**runners}
        return self.call(method, *args)[0]

    def adapter(self) -> Iterator[Any]:
        return self.stream(adapter_in(self.info.dtype))

    def merged(self, precisions: Precisions = tensor_streams.FP32) -> Iterator[Any]:
        select = partial(tensor_streams.merged, precisions=precisions)
        return self.stream(lambda own: select(own.own_module.model, own.ranks))

    def state(self) -> Iterator[Any]:
        return self.stream(GRPOLearner.state)

    def stream(self, select: Select) -> Iterator[Any]:
        """Yields the selected tensors in chunks. Actors prepare one chunk ahead, and no more."""
        self.call(GRPOLearner.open_stream, select)
        ask = partial(self._begin, GRPOLearner.next_chunk, [()] * max(1, len(self)), {})
        answer = ask()
        while chunks := answer()[0]:
            answer = ask()
            yield chunks.pop()

    def fetch(self, stream: Iterable[Any]) -> Iterator[Chunk]:
        """Brings a stream to this process."""
        try:
            yield from stream if self.is_local else map(ray.get, stream)
        except RayError as error:
            self._fail(error)

    def load_state(self, chunks: Iterable[Chunk]) -> None:
        for index, chunk in enumerate(chunks):
            self.call(GRPOLearner.load_state, chunk if self.is_local else ray.put(chunk), not index)

    def get_state(self, components: Any = None, *, not_components: Any = None) -> dict[str, Any]:
        """Gathers from all ranks. RLlib's own asks one, which would wait for the others' shards."""
        if not self._check_component(COMPONENT_LEARNER, components, not_components):
            return {}
        own = self._get_subcomponents(COMPONENT_LEARNER, components)
        others = self._get_subcomponents(COMPONENT_LEARNER, not_components)
        return {COMPONENT_LEARNER: self.call(GRPOLearner.whole_state, own, others)[0]}

    def module(self) -> Any:
        """The live module if it is in this process, and else a copy on the CPU."""
        if self.is_local:
            return self._learner.own_module
        spec = self.config.get_default_rl_module_spec()
        whole = self._spec._replace(sharded=False, teacher=None)
        spec.model_config = {"spec": whole, "device": torch.device("cpu")}
        copy = spec.build()
        copy.set_state(self.get_weights()[DEFAULT_MODULE_ID])
        return copy

    save_to_path = restore_from_path = refusal("the algorithm's own method stores a whole run")
    add_module = remove_module = refusal("GRPO trains the one model of model_id")

    def shutdown(self) -> None:
        """Kills the ranks. RLlib's own waits for them, and removes the shared placement group."""
        if getattr(self, "_is_shut_down", True):
            return
        self._is_shut_down = True
        if self._learner is not None and self._learner._is_built:
            self._learner.shutdown()
        if ray.is_initialized():
            for worker in self._workers or ():
                ray.kill(worker)
