"""Scores a run's stored groups again, through the scorer that training uses."""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from env_runners.episodes.episode_config import row_turn
from env_runners.episodes.postprocessing import reward_request
from env_runners.prompts.chat import Turn
from env_runners.prompts.image_loading import read_image
from env_runners.prompts.row_records import MAIN, Row
from env_runners.records import Episode, Group, Sampling, Task
from env_runners.rollout_json import stored_episode, without_files
from learner.cli.rescoring.changes import Changes
from learner.cli.rescoring.row_lookup import RowLookup
from learner.data.rows import load_rows
from learner.models.identity import Commits
from learner.plan.sandboxing import needed_sandbox
from learner.plan.task_parts import within
from learner.settings.config_files import refuse_placeholders
from learner.settings.validation import Settings
from learner.storage.configs import read_config
from learner.storage.run_files import CONFIG, ROLLOUTS, is_run, parse_group, read_record
from rewards.base.errors import InputError, error_context
from rewards.records import Scores
from rewards.sandbox.selection import Sandbox
from rewards.scorer import Pools, Scorer
from rewards.specs import check_columns, prepare

NEEDED_KEYS = ("rewards", "dataset", "eval_dataset", "sandbox")
KEYS = (*NEEDED_KEYS, "reward_timeout_s", "reward_workers", "mixture")
GROUPS_AT_ONCE = 32
REMARKS = {
    "lost": "are left out: no row of the dataset has their prompt now or, for an env or an agent, "
    "all of their columns",
    "old": "are from before Cohort stored token ids and `trainer_state`. Functions that take "
    "`completion_ids` or `trainer_state` by name can't score them, and keep their stored scores",
    "masked": "had a secret, so their text is masked and their token ids weren't stored",
}


def rescore(run: Path, given: dict[str, Any]) -> Iterator[str]:
    """Yields the lines of the report. It writes nothing."""
    if not is_run(run):
        raise InputError(f"{run} isn't a run's output_dir. Name one.")
    for key in sorted(given.keys() - {*KEYS}):
        raise InputError(f"{key} doesn't change a stored score. Rescoring takes {', '.join(KEYS)}.")
    values = (stored := read_config(run / CONFIG)) | given
    before, settings = Settings.parse(stored), Settings.parse(values)
    files = [p for p in (run / ROLLOUTS).glob("*") if re.fullmatch(r"\d+(-\w+)?\.jsonl", p.name)]
    changes, remarks, notes = Changes(), Counter[str](), dict[str, None]()
    commits = Commits(read_record(run).get("commits"))
    with ExitStack() as stack:
        parts = {}
        for name, (_, keys) in settings.parts().items():
            with within(name, bool(settings.mixture)):
                refuse_placeholders({key: getattr(keys, key) for key in NEEDED_KEYS})
                earlier = before.parts().get(name, (0, keys))[1]
                parts[name] = stack.enter_context(closing(PartScorer(keys, earlier, commits)))
        threads = ThreadPoolExecutor(GROUPS_AT_ONCE)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)

        def score(place: str, line: dict[str, Any]) -> tuple[Group | None, str]:
            part = parts.get(line.get("part", MAIN))
            try:
                return part.score(line) if part else (None, "")
            except (LookupError, TypeError, AttributeError) as error:
                raise InputError(f"{place} isn't a group as Cohort stores it: {error!r}") from None

        for path in sorted(files, key=lambda path: (len(path.name.partition("-")[0]), path.name)):
            with path.open("rb") as file:
                lines = [parse_group(line, path, n) for n, line in enumerate(file, 1)]
            places = [f"{ROLLOUTS}/{path.name} line {n}" for n in range(1, len(lines) + 1)]
            results = threads.map(score, places, lines)
            for place, line, (group, remark) in zip(places, lines, results, strict=True):
                remarks[remark] += 1
                if group:
                    changes.add(place, line, group, f"{line['part']}/" if "part" in line else "")
                    notes |= dict.fromkeys(group.scores.notes)
                    remarks["failed"] += len(group.scores.failed)
    said = [f"{remarks[kind]:,} groups {REMARKS[kind]}." for kind in REMARKS if remarks[kind]]
    if not changes.groups:
        raise InputError(" ".join([f"{run} has no rollouts to rescore.", *said]))
    yield from changes.lines()
    if remarks["failed"]:
        said.append(f"A function failed on {remarks['failed']:,} completions.")
    yield from (f"\n{text}" for text in (*said, *notes))


class PartScorer:
    """Scores the stored groups of one part of a run. It is thread-safe."""

    def __init__(self, settings: Settings, stored: Settings, commits: Commits) -> None:
        self._settings, self._stored = settings, stored
        self._rewards = prepare(settings.rewards, commits.of, Sandbox.of(settings.sandbox))
        needed_sandbox(settings.model_copy(update={"tools": []}), self._rewards)
        self._lookups: dict[str | None, RowLookup | None] = {}
        self._loading = threading.Lock()
        limits = settings.reward_timeout_s, settings.reward_workers
        pools: Pools = {}
        self._scorer = Scorer(self._rewards, *limits, pools)
        textual = [r for r in self._rewards if not r.named & {"completion_ids", "trainer_state"}]
        self._textual = Scorer(textual, *limits, pools)

    def score(self, line: dict[str, Any]) -> tuple[Group | None, str]:
        """Returns the group with today's scores, and the key of any remark on it."""
        if not (row := self._row(line)):
            return None, "lost"
        completions, state = line["completions"], line.get("trainer_state", {})
        has_ids = all(one.get("token_ids") is not None for one in completions)
        episodes = [stored_episode(one, line["prompt"]) for one in completions]
        if not state and self._stored.has_episodes:
            episodes = [*map(self._with_env_reward, episodes, completions)]
        sampling = Sampling(state.get("max_completion_length", self._stored.max_completion_length))
        progress = {key: state[key] for key in ("max_steps", "epoch") if key in state}
        task = Task(
            0, 0, row, len(episodes), sampling, step=state.get("global_step", 0), **progress
        )
        scorer = self._scorer if has_ids else self._textual
        scores = Scores.empty(scorer.weights, task.size)
        if replied := [index for index, episode in enumerate(episodes) if episode.paths]:
            with error_context(row.origin):
                shown = row_turn(replace(row, images=tuple(map(read_image, row.images))))
            first = Turn(without_files(line["prompt"]))
            request = reward_request(task, first, [episodes[index] for index in replied], shown)
            if not has_ids:  # A function that reads them from **kwargs finds none.
                own = [one._replace(replies=[]) for one in request.completions]
                request = replace(request, completions=own)
            scores = scorer.score(request).scatter(replied, task.size)
        for reward in (reward for reward in self._rewards if reward.name not in scores.weights):
            kept = [one["rewards"].get(reward.name) for one in completions]
            scores = scores.plus(reward.name, reward.weight, kept)
        remark = "" if has_ids else "masked" if state else "old"
        return Group(task, line["prompt"], episodes, scores, 0), remark

    def _with_env_reward(self, episode: Episode, stored: dict[str, Any]) -> Episode:
        """Before it was stored, an env's reward is what the functions leave of the whole."""
        weights = [
            e.get("weight", 1.0) if isinstance(e, dict) else 1.0 for e in self._stored.rewards
        ]
        scores = zip(weights, stored["rewards"].values(), strict=False)
        given = sum(weight * (score or 0.0) for weight, score in scores)
        return replace(
            episode, env_reward=None if stored["reward"] is None else stored["reward"] - given
        )

    def _row(self, line: dict[str, Any]) -> Row | None:
        with self._loading:
            if (name := line.get("set")) not in self._lookups:
                self._lookups[name] = self._lookup(name, line.get("part"))
        lookup = self._lookups[name]
        return lookup.find(line) if lookup else Row("", {}, str(line.get("row")))

    def _lookup(self, name: str | None, part: str | None) -> RowLookup | None:
        key, source, split = "dataset", self._settings.dataset, "train"
        if name is not None:
            own = name.removeprefix(f"mixture/{part}").removeprefix("/") if part else name
            key, source, split = "eval_dataset", self._settings.eval_sources.get(own), "test"
        shown = not self._settings.has_episodes
        rows = None if source is None else load_rows(source, key, split, needs_prompt=shown)
        with error_context(key):
            check_columns(self._rewards, rows.column_names if rows else ())
        return RowLookup(rows, by_prompt=shown) if rows else None

    def close(self) -> None:
        self._scorer.close()
