"""Groups that a test made, on the way that a runner's take to the learners."""

from env_runners.outlines import Outline
from learner.records import Parcel, Sampled
from learner.worker.orders import work_of


def orders(recipe, groups, advantages, version=0, ranks=1):
    sampled = [
        Sampled(group.task, Outline.of(group), Parcel({ticket: group}, None, ""), ticket)
        for ticket, group in enumerate(groups)
    ]
    return recipe.orders(sampled, advantages, version, ranks)


def work(recipe, groups, advantages, version=0):
    return work_of(*orders(recipe, groups, advantages, version))


def groups_of(batch):
    """From a runner in this process."""
    return [group.parcel.groups[group.ticket] for group in batch.groups]
