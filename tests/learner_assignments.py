"""Turns groups that a test made into learners' batches, as the driver does a runner's."""

from env_runners.group_summary import GroupSummary
from learner.driver.minibatches import Minibatcher
from learner.plan.objective import objective_of
from learner.records import GroupRefs, SampledGroup
from learner.worker.learner_assignment import rank_batch_of


def minibatcher(settings):
    return Minibatcher(settings, 1, objective_of(settings))


def assignments(batcher, groups, advantages, version=0, ranks=1):
    sampled = [
        SampledGroup(
            group.task, GroupSummary.of(group), GroupRefs({task_id: group}, None, ""), task_id
        )
        for task_id, group in enumerate(groups)
    ]
    return batcher.assignments(sampled, advantages, version, ranks)


def work(batcher, groups, advantages, version=0):
    return rank_batch_of(*assignments(batcher, groups, advantages, version))


def groups_of(batch):
    """Returns a train batch's groups, if its runner is in this process."""
    return [group.refs.groups[group.task_id] for group in batch.groups]
