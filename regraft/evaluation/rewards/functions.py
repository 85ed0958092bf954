"""A built-in metric as a reward, or the user's function, with the signature of a metric or of one of TRL's rewards."""

import asyncio
import inspect
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from regraft.errors import TransientError, first_line
from regraft.evaluation.metrics import BUILT_IN
from regraft.evaluation.metrics.custom import extra_arguments, find_function, is_a_trl_reward
from regraft.evaluation.results import Outcome
from regraft.evaluation.rewards.records import AnswerScorer, Attempt, Scorers
from regraft.system.silence import limiting_silence, watched

log = logging.getLogger(__name__)


def built_in_scorer(name: str) -> AnswerScorer:
    metric, unused = BUILT_IN[name], {"row_id": "", "group": "", "loss_sum": 0, "label_tokens": 0, "label_bytes": 0}

    def score(attempts: Sequence[Attempt]) -> list[float]:
        # BLEU takes the references of all rows with one prompt, so each row gets a prompt of its own.
        known = ({"prompt": one.origin, "prediction": one.answer, "reference": one.reference} for one in attempts)
        rows = [Outcome.model_validate(unused | own) for own in known]
        return [value if metric.higher_is_better else -value for value in metric.row_scores(rows)]

    return score


class FunctionScorer:
    """It is called with one row's answers at a time. So an error has a row, and no score depends on the batch."""

    def __init__(self, path: str, scorers: Scorers, progress: SimpleNamespace) -> None:
        """`progress` is passed as TRL's `trainer_state`."""
        self._path, self._scorers, self._progress, self._function = path, scorers, progress, find_function(path)
        self._is_of_trl = is_a_trl_reward(self._function)
        self._extras = [] if self._is_of_trl else extra_arguments(self._function, path)
        self._sign = 1 if getattr(self._function, "higher_is_better", True) else -1

    def __call__(self, attempts: Sequence[Attempt]) -> list[float | None]:
        return [one for _, group in groupby(attempts, lambda one: one.origin) for one in self._of_a_row(list(group))]

    def _of_a_row(self, group: list[Attempt]) -> list[float | None]:
        with self._blamed(group[0]):
            found = self._as_trl_calls(group) if self._is_of_trl else list(map(self._as_a_metric, group))
            if len(values := [None if one is None else self._sign * float(one) for one in found]) != len(group):
                raise ValueError(f"it returned {len(values)} rewards for {len(group)} answers")
        return values

    def _as_a_metric(self, attempt: Attempt) -> Any:
        known = {"prompt": attempt.prompt, "row": attempt.fields}
        return _awaited(self._function(attempt.answer, attempt.reference, **{key: known[key] for key in self._extras}))

    def _as_trl_calls(self, group: list[Attempt]) -> Any:
        row, as_chats = group[0], group[0].row_has_messages
        arguments = {name: [cell] * len(group) for name, cell in row.fields.items()} | {
            "prompts": [row.messages if as_chats else row.question] * len(group),
            "completions": [[{"role": "assistant", "content": one.text}] if as_chats else one.text for one in group],
            "completion_ids": [one.ids for one in group],
        }
        others = {"trainer_state": self._progress, "log_extra": _note, "log_metric": _note}
        return _awaited(self._function(**_taken_by(self._function, arguments | others)))

    @contextmanager
    def _blamed(self, attempt: Attempt) -> Iterator[None]:
        minutes, subject = self._scorers.patience_minutes, f"the reward {self._path}"
        try:
            with limiting_silence(minutes), watched(subject, may_loop=True):
                yield
        except TransientError as error:
            log.debug("The reward %s hung: %s", self._path, "".join(traceback.format_exception(error)))
            raise attempt.error(
                f"{subject} gave no result on this row within {minutes:g} minutes, which is half of "
                "train.stall_minutes. debug.log shows where it stood. Give it a time limit of its own"
            ) from None
        except (Exception, SystemExit) as error:  # A reward may run a model's code, which may call exit().
            log.debug("The reward %s failed: %s", self._path, "".join(traceback.format_exception(error)))
            cause = f": {first_line(error)}" if self._scorers.may_quote else ", whose message is in debug.log"
            raise attempt.error(
                f"{subject} failed on this row with {type(error).__name__}{cause}. Make it return a number for any text"
            ) from None


def _taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def _awaited(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _note(name: str, value: object) -> None:
    log.debug("A reward logs %s: %r", name, value)
