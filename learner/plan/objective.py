"""Builds the loss that the keys describe."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from learner.core.objective.losses import CORRECTIONS, LOSSES, Loss, Objective, Tokens
from learner.plan.user_functions import UserFunction
from learner.settings.validation import Settings
from rewards.base.errors import InputError


def objective_of(settings: Settings) -> Objective:
    return Objective(
        _loss(settings.loss_type),
        settings.epsilon,
        settings.epsilon_high,
        sequence_ratio=settings.importance_sampling_level == "sequence",
        beta=settings.beta,
        sampler_cap=settings.sampler_correction_cap if settings.sampler_correction else None,
        correction=CORRECTIONS[settings.sampler_correction_mode],
        off_policy_threshold=settings.off_policy_mask_threshold,
        entropy_coef=settings.entropy_coef,
        teacher_weight=settings.teacher_weight if settings.has_teacher else None,
    )


def _loss(loss_type: Any) -> Loss:
    """Returns a built-in loss, or the user's after a trial call that shows a mistake early."""
    if isinstance(loss_type, str) and loss_type in LOSSES:
        return LOSSES[loss_type]
    basic = Tokens._fields[: Tokens._fields.index("entropy")]
    function = UserFunction("loss_type", loss_type, basic, Tokens._fields[len(basic) :])
    logprobs, ids = torch.full((3,), -1.0, requires_grad=True), torch.tensor([0, 0, 1])
    old, ratio, entropy = logprobs.detach(), (logprobs + 1).exp(), -logprobs
    trial = Tokens(logprobs, old, ratio, torch.ones(3), 0.2, 0.2, entropy, ids, ids)
    if not _custom_term(function, trial).requires_grad:
        raise InputError("loss_type has no gradient. Compute it from logprobs or ratio.")
    return Loss(partial(_custom_term, function))


def _custom_term(function: UserFunction, tokens: Tokens) -> Tensor:
    return function({tokens.logprobs.shape: "token"}, **tokens._asdict())
