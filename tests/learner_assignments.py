"""Groups that a test made, on the way that a runner's take to the learners."""

from env_runners.group_summary import GroupSummary
from learner.records import GroupRefs, SampledGroup
from learner.worker.learner_assignment import rank_batch_of


def assignments(recipe, groups, advantages, version=0, ranks=1):
    sampled = [
        SampledGroup(
            group.task, GroupSummary.of(group), GroupRefs({task_id: group}, None, ""), task_id
        )
        for task_id, group in enumerate(groups)
    ]
    return recipe.assignments(sampled, advantages, version, ranks)


def work(recipe, groups, advantages, version=0):
    return rank_batch_of(*assignments(recipe, groups, advantages, version))


def groups_of(batch):
    """From a runner in this process."""
    return [group.refs.groups[group.task_id] for group in batch.groups]
