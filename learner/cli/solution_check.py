"""For `cohort check`: scores rows' own solutions with `code_tests`."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

from env_runners.episodes.postprocessing import user_text
from env_runners.prompts.chat import Turn
from env_runners.prompts.row_records import Row
from learner.cli.dry_run import CheckWarning
from learner.data.task_stream import TaskSource
from learner.plan.task_parts import TaskPart
from rewards.base.errors import InputError
from rewards.builtin.code_grading import FAILED_TEST
from rewards.builtin.code_layouts import solution_of
from rewards.records import RewardRequest, ScoredCompletion
from rewards.scorer import Scorer

ROWS_SEARCHED, SOLUTIONS_RUN, AT_ONCE = 1000, 50, 4


def solution_reply(row: Row) -> str | None:
    solution = solution_of(row.columns)
    return solution and f"````python\n{solution}\n````"


def check_solutions(part: TaskPart, source: TaskSource) -> Iterator[str]:
    """Yields how many solutions pass. If none does, the tests can't be trusted."""
    config = part.episode_config
    rows = (source.rows[source.index(n)] for n in range(min(len(source.rows), ROWS_SEARCHED)))
    rewards = [reward for reward in config.rewards if reward.built_in == "code_tests"][:1]
    if not rewards or not (solved := [*islice(filter(solution_reply, rows), SOLUTIONS_RUN)]):
        return
    scorer = Scorer(rewards, config.reward_timeout_s, workers=1)
    with closing(scorer), ThreadPoolExecutor(AT_ONCE) as threads:
        scores = [*threads.map(lambda row: scorer.score(_request(row), strict=True), solved)]
    tested = sum(one.totals != [None] for one in scores)
    pairs = zip(solved, (one.extras[FAILED_TEST][0] for one in scores), strict=True)
    failures = [f"\n  {row.origin}: {failure}" for row, failure in pairs if failure]
    found = (
        f"{source.key}: {tested - len(failures)} of {tested} rows' own solutions pass their tests."
    )
    if len(failures) == tested > 1:
        raise InputError(f"{found} Mend the tests, or name them.{''.join(failures[:3])}")
    yield CheckWarning(f"Warning: {found}{''.join(failures[:3])}") if failures else found


def _request(row: Row) -> RewardRequest:
    messages, text = Turn(row.prompt).messages, solution_reply(row) or ""
    completion = ScoredCompletion(text, [{"role": "assistant", "content": text}], [])
    return RewardRequest(row.origin, user_text(messages), messages, [completion], row.columns)
