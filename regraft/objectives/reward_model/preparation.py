"""A reward model's rows: pairs as for preferences, with each sequence as plain transformers would tokenise it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from regraft.config.schema.evaluation import SetConfig, metric_name
from regraft.data.formats import Chat
from regraft.data.readers import DataFile
from regraft.data.store import RowSet
from regraft.data.tokenize import Encoder, Question
from regraft.data.turns import Turn
from regraft.errors import InputError
from regraft.evaluation.eval_sets import EvalSet
from regraft.objectives.preference import evaluation
from regraft.objectives.preference.layout import PreferenceEncoder
from regraft.objectives.preference.preparation import PairBuilder, set_of_pairs

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

_METRICS = ("preference_accuracy", "loss")


class WholeTurns(Encoder):
    """The score is read at the last token. So a chat ends as its template ends it, which may be in a line break."""

    def _question_and_answer(self, turn: Turn, chat: Chat) -> tuple[Question, list[int]]:
        assert self.turns
        ending = self.turns.end_of_call if "tool_calls" in chat.messages[turn.place] else self.turns.end_of_turn
        return super()._question_and_answer(
            turn._replace(answer=turn.answer + ending.trailer, end=turn.end + ending.trailer), chat
        )


class PairEncoder(WholeTurns, PreferenceEncoder):
    pass


class RewardDataBuilder(PairBuilder):
    def _make_encoder(self, tokenizer: Tokenizer, new_tokens: list[str]) -> Encoder:
        return PairEncoder(tokenizer, self._format, self._max_length, new_tokens)


def prepare_set(section: str, settings: SetConfig, files: list[DataFile], held_out: RowSet) -> RowSet:
    if settings.task not in (None, "preference", held_out.prompt_format.task):
        raise InputError(f"{section}.task is '{settings.task}', but the model is a reward model. Remove the set.")
    return set_of_pairs(section, settings, files, held_out)


def check_eval_set(eval_set: EvalSet) -> None:
    if misfit := next((name for name in eval_set.metrics if name not in _METRICS), None):
        raise InputError(
            f"{eval_set.section}: {metric_name(misfit)} cannot be measured on a reward model. "
            f"In the metrics and in the gate, choose from: {', '.join(_METRICS)}."
        )
    evaluation.check_eval_set(eval_set)
