"""Checks that `teacher_model_id` can score the student's tokens and images."""

from typing import Any

from learner.models.identity import Commits
from learner.models.model_info import ModelSource, inspect_model
from learner.settings.validation import Settings
from rewards.base.errors import InputError


def inspect_teacher(
    settings: Settings, student: ModelSource, commits: Commits
) -> tuple[ModelSource, str | None]:
    """Returns the teacher, and a warning if it lacks some of the student's tokens."""
    keys = {key: getattr(settings, key) for key in ("precision", "trust_remote_code")}
    try:
        teacher = inspect_model(Settings(model_id=settings.teacher_model_id, **keys), commits)
    except InputError as error:
        raise InputError(f"teacher_model_id: {str(error).removeprefix('model_id: ')}") from None
    if teacher.spec.adapter_id:
        raise InputError("teacher_model_id is a LoRA adapter. Give the model with it merged in.")
    ours, theirs = (_by_id(model.chat.tokenizer) for model in (student, teacher))
    if clashes := [number for number in ours.keys() & theirs if ours[number] != theirs[number]]:
        first = min(clashes)
        raise InputError(
            f"teacher_model_id has another vocabulary: id {first} is {theirs[first]!r} there and "
            f"{ours[first]!r} in model_id, and {len(clashes):,} ids differ in all. Choose a "
            "teacher of the same family."
        )
    # Any of the teacher's stop tokens stands for the student's.
    lacking = sorted(
        ours.keys() - theirs - {student.chat.tokenizer.pad_token_id} - student.chat.eos_ids
    )
    names = ", ".join(repr(ours[number]) for number in lacking[:5])
    warning = (
        f"The teacher lacks {len(lacking)} of the model's tokens, and will punish them: {names}."
    )
    return teacher, warning if lacking else None


def check_sight(teacher: ModelSource, student: ModelSource) -> None:
    """Refuses a teacher that can't take the images as the student's processor makes them."""

    def processing(model: ModelSource) -> Any:
        tower = getattr(model.config, "vision_config", None)
        sizes = (getattr(tower, key, None) for key in ("image_size", "patch_size"))
        tokens = getattr(model.config, "image_token_id", None)
        return model.chat.vision and (type(model.chat.vision.processor), tokens, *sizes)

    if processing(teacher) != processing(student):
        raise InputError(
            "teacher_model_id doesn't take images as model_id does, and this run may show some. "
            "Choose a teacher of the same family."
        )


def _by_id(tokenizer: Any) -> dict[int, str]:
    return {number: token for token, number in tokenizer.get_vocab().items()}
