"""The child process that runs rewards and the judge over the models' answers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import TypeVar

from regraft.config.schema.evaluation import JUDGE, metric_name
from regraft.data.codec import TextCodec
from regraft.data.store import read_eval_rows
from regraft.evaluation.grading import Answered, Grades, GradingJob
from regraft.evaluation.results import VerdictCounts
from regraft.evaluation.rewards.records import Attempt, Reward
from regraft.evaluation.rewards.rewarding import Rewarder, total_reward
from regraft.models.tokenizer import load_tokenizer
from regraft.system.jobs import ProgressEvent

_AT_ONCE = 64
Item = TypeVar("Item")
Score = TypeVar("Score")
Work = Generator[ProgressEvent, None, None]
Attempts = dict[str, Attempt]
"""By the row's id."""


def grade_all(job: GradingJob) -> Iterator[ProgressEvent]:
    grader = _Grader(job)
    if "reward" in job.metrics:
        yield from grader.add_rewards()
    for model in (one for one in job.scorers.models if one.name in job.metrics):
        yield from grader.add_scores_of(model)
    if "win_rate" in job.metrics:
        yield from grader.add_win_rates()
    grader.grades().save(job.out)


class _Grader:
    def __init__(self, job: GradingJob) -> None:
        self._job, self._rewarder, self._counts = job, Rewarder(job.scorers), Counter[str]()
        self._attempts = list(map(_attempts_of, job.models))
        self._scores: list[dict[str, dict[str, float]]] = [defaultdict(dict) for _ in job.models]

    def grades(self) -> Grades:
        scores = [
            {name: [column[row.row_id] for row in model.outcomes.rows] for name, column in own.items()}
            for model, own in zip(self._job.models, self._scores, strict=True)
        ]
        judge = self._job.scorers.judge
        limit = {"max_unreadable": judge.settings.max_unreadable} if judge and self._counts else None
        return Grades(scores=scores, verdicts=limit and VerdictCounts.model_validate(limit | dict(self._counts)))

    def add_rewards(self) -> Work:
        """A reward that leaves out one model's answer to a row counts for no model there."""
        rewards, found = self._job.scorers.rewards, []
        for reward in rewards:
            by_model = yield from self._by_model(reward)
            missing = {row_id for own in by_model for row_id, score in own.items() if score is None}
            found.append([{key: None if key in missing else score for key, score in own.items()} for own in by_model])
            if reward.name == JUDGE:
                self._counts.update(asked=len(set().union(*by_model)), unreadable=len(missing))
        for number, attempts in enumerate(self._attempts):
            totals = (total_reward(rewards, [own[number][row_id] for own in found]) for row_id in attempts)
            self._scores[number]["reward"] = {key: total or 0.0 for key, total in zip(attempts, totals, strict=True)}

    def add_scores_of(self, model: Reward) -> Work:
        by_model = yield from self._by_model(model)
        for scores, own in zip(self._scores, by_model, strict=True):
            scores[metric_name(model.name)] = {row_id: score or 0.0 for row_id, score in own.items()}

    def _by_model(self, reward: Reward) -> Generator[ProgressEvent, None, list[dict[str, float | None]]]:
        found = []
        for model, attempts in zip(self._job.models, self._attempts, strict=True):
            score, note = partial(self._rewarder.scores, reward), f"{metric_name(reward.name)} of {_title(model)}"
            found.append(dict(zip(attempts, (yield from _in_parts(score, list(attempts.values()), note)), strict=True)))
        return found

    def add_win_rates(self) -> Work:
        """Beside a champion the base decides nothing, so no verdict is bought for it."""
        rivals = self._attempts[self._job.rival]
        for number, (model, attempts) in enumerate(zip(self._job.models, self._attempts, strict=True)):
            if model.role == "base" and number != self._job.rival:
                continue
            pairs = [(one, rivals.get(row_id, one)) for row_id, one in attempts.items()]
            found = yield from _in_parts(self._rewarder.judge.compare, pairs, f"verdicts on {_title(model)}")
            self._scores[number]["win_rate"] = {key: one.score for key, one in zip(attempts, found, strict=True)}
            for one in found:
                self._counts.update(asked=one.was_asked, unreadable=one.is_unreadable)
                self._counts.update(compared=one.was_asked, follow_the_order=one.follows_the_order)


def _title(model: Answered) -> str:
    return model.eval_job.eval_model.title


def _in_parts(
    score: Callable[[Sequence[Item]], Sequence[Score]], items: Sequence[Item], note: str
) -> Generator[ProgressEvent, None, list[Score]]:
    found: list[Score] = []
    for start in range(0, len(items), _AT_ONCE):
        found += score(items[start : start + _AT_ONCE])
        yield ProgressEvent(done=len(found), total=len(items), note=note)
    return found


def _attempts_of(model: Answered) -> Attempts:
    """An outcome keeps no tokens, so its answer is tokenised again."""
    job, attempts = model.eval_job, Attempts()
    layout = job.prompt_format.objective.layout_of(job.prompt_format)
    rows = {f"{held.row.id:016x}": held.row for held in read_eval_rows(job.rows.path)}
    tokenizer = load_tokenizer(job.eval_model.tokenizer_folder, job.eval_model.trust_remote_code)
    codec = TextCodec(tokenizer)
    for outcome in model.outcomes.rows:
        row, text = rows[outcome.row_id], outcome.thinking + outcome.prediction
        ids = codec.encode(text) + [tokenizer.eos_token_id] * (not outcome.cut_short)
        asked = Attempt.at(row, layout.read(row.fields), outcome.turns)
        attempts[outcome.row_id] = asked._replace(
            prompt=outcome.prompt, reference=outcome.reference, text=text, ids=ids
        )
    return attempts
