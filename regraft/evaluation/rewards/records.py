"""An answer that is to be scored, and the rewards and the judge of a run, with their models found."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from regraft.config.schema.evaluation import JUDGE, JudgeConfig, metric_name, names_a_function
from regraft.data.detection import conversation_column
from regraft.data.formats import Chat, Document, Sample
from regraft.data.messages import Message, has_content, is_trained
from regraft.data.rows import Fields, Row, with_plain_names
from regraft.errors import InputError
from regraft.evaluation.metrics.custom import source_digest
from regraft.evaluation.metrics.text import split_thinking
from regraft.inference.eval_model import EvalModel
from regraft.records import Record


class Attempt(NamedTuple):
    """A model's answer to a row."""

    fields: Fields
    origin: str
    messages: list[Message]
    """All before the answer. A plain prompt is one message."""
    tools: list[Any]
    is_a_chat: bool
    """Otherwise the answer goes on with the prompt's text."""
    prompt: str = ""
    """As the model saw it, with any chat template."""
    reference: str = ""
    text: str = ""
    """All that the model wrote."""
    ids: list[int] = []

    @classmethod
    def at(cls, row: Row, sample: Sample, turn: int = 0) -> Self:
        """Before there is an answer. `turn` counts a chat's trained answers from 1, and 0 is its last."""
        assert not isinstance(sample, Document)
        if not isinstance(sample, Chat):
            return cls(row.fields, row.origin, [{"role": "user", "content": sample.prompt}], [], is_a_chat=False)
        places = [at for at, one in enumerate(sample.messages) if at and is_trained(one) and has_content(one)]
        earlier = ({key: one[key] for key in one if key != "weight"} for one in sample.messages[: places[turn - 1]])
        return cls(row.fields, row.origin, list(earlier), sample.tools, is_a_chat=True)

    @property
    def answer(self) -> str:
        """Without its thinking."""
        return split_thinking(self.text)[1]

    @property
    def question(self) -> str:
        return str(self.messages[-1]["content"])

    @property
    def to_classify(self) -> str:
        """An answer that goes on with its prompt may begin in the middle of a sentence."""
        return self.answer if self.is_a_chat else self.question + self.answer

    @property
    def row_has_messages(self) -> bool:
        fields = with_plain_names(self.fields)
        return self.is_a_chat and bool(conversation_column(fields) or isinstance(fields.get("prompt"), list))

    def error(self, problem: str) -> InputError:
        return Row(self.fields, self.origin).error(problem)


AnswerScorer = Callable[[Sequence[Attempt]], Sequence[float | None]]
"""None leaves an answer without a score."""


class Reward(Record):
    name: str
    """As in the config."""
    weight: float = 1.0
    model: EvalModel | None = None

    @property
    def identity(self) -> list[object]:
        source = source_digest(self.name) if names_a_function(self.name) else None
        return [metric_name(self.name), self.weight, self.model.content if self.model else source]


class JudgeSetup(Record):
    settings: JudgeConfig
    model: EvalModel | None = None
    """Unless it is behind a server."""

    @property
    def identity(self) -> object:
        """Of what decides a verdict. The address counts, since many servers ignore the model's name."""
        settings = self.settings
        return [self.model.content if self.model else [settings.url, settings.model], settings.rubric, settings.options]


class Scorers(Record):
    """All that a config names to score answers by, beyond the metrics that are computed from the outcomes alone."""

    rewards: list[Reward] = []
    models: list[Reward] = []
    """Those that are named as metrics."""
    judge: JudgeSetup | None = None
    patience_minutes: float
    """After which a function is taken to hang."""
    may_quote: bool

    def has_reward(self, name: str) -> bool:
        return any(reward.name == name for reward in self.rewards)

    @property
    def rewards_identity(self) -> list[object]:
        judge = [self.judge.identity] if self.judge and self.has_reward(JUDGE) else []
        return [*(reward.identity for reward in self.rewards), *judge]

    @property
    def identity(self) -> list[object]:
        judge = self.judge and [self.judge.identity, self.judge.settings.max_unreadable]
        return [self.rewards_identity, [one.identity for one in self.models], judge]
