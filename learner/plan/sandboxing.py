"""Finds out whether a part runs a model's code, and refuses it if that can't be done."""

from collections.abc import Iterable, Sequence

from env_runners.episodes import python_tool
from env_runners.episodes.postprocessing import user_text
from env_runners.prompts.chat import Turn
from env_runners.prompts.row_records import Row
from learner.settings.validation import Settings
from rewards.base.errors import InputError, error_context
from rewards.builtin.code_layouts import TEST_COLUMNS, tests_of
from rewards.sandbox.selection import Sandbox
from rewards.specs import Reward


def needed_sandbox(settings: Settings, rewards: Sequence[Reward]) -> Sandbox | None:
    """Returns the sandbox, once it has run a line of code. None, if nothing needs one."""
    if python_tool.NAME not in settings.tools and not any(one.needs_sandbox for one in rewards):
        return None
    sandbox = Sandbox.of(settings.sandbox)
    sandbox.check()
    return sandbox


def check_tests(rewards: Sequence[Reward], rows: Iterable[Row]) -> None:
    """Refuses rows whose tests `code_tests` can't read, and rows of which none has any."""
    if not any(reward.built_in == "code_tests" for reward in rewards):
        return
    found = False
    for row in rows:
        with error_context(row.origin):
            found |= tests_of(row.columns, user_text(Turn(row.prompt).messages)) is not None
    if not found and len(rewards) == 1:
        raise InputError(
            f"code_tests finds no tests. It reads them from {', '.join(TEST_COLUMNS)}. Name your "
            "column with `{source: ..., columns: {tests: NAME}}`."
        )
