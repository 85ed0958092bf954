"""Turns passages into rows: a writer asks about their facts, and the teacher answers with the passage in view."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from regraft.config import Config
from regraft.data.readers import DataFile, rows_of, unchanged
from regraft.data.rows import MODEL_LABELLED, Fields, Row, as_text, normalised, text_hash, with_plain_names
from regraft.data.sources import DataFiles
from regraft.errors import InputError
from regraft.evaluation.metrics.text import split_thinking
from regraft.inference.chat_server import Reply
from regraft.objectives.distillation.answering import file_of
from regraft.objectives.distillation.asking import DRAW, Asker, Request
from regraft.objectives.distillation.teachers import find_model, find_teacher
from regraft.objectives.document.facts import content_words, facts_in
from regraft.objectives.document.passages import ANSWER, PASSAGE, QUESTION, TITLE
from regraft.objectives.document.prompts import (
    NAMES_IN_EXAMPLES,
    PHRASE,
    SENTENCE,
    UNKNOWN,
    teachers_view,
    writers_view,
)
from regraft.objectives.interface import Calls, Completed

_TEMPERATURE = 0.7
_TOKENS_HERE = {QUESTION: 48, "short": 24, "sentences": 128}
"""A model that is run here gets no more, since one that rambles holds up its batch. A server's may have to think."""
_GROUNDED = {"short": 1.0, "sentences": 0.6}
"""The least share of an answer's own words that the passage must have."""
_A_QUESTION = re.compile(r"(?:question:)?[\s*\"]*([^\n]+[?？؟])[\s*\"]*", re.I)  # noqa: RUF001
_NEEDS_THE_TEXT = re.compile(r"\b(?:the|this) (?:given |above )?(text|passage|sentence)\b", re.I)


class _Question(NamedTuple):
    passage: Row
    text: str
    is_a_stand_in: bool = False

    @property
    def row(self) -> Row:
        return Row(self.passage.fields | {QUESTION: self.text}, self.passage.origin)


def is_a_passage(fields: Fields) -> bool:
    return fields.keys() == {TITLE, PASSAGE}


def question_in(reply: Reply, passage: str) -> str | None:
    """None unless it is one whole question that can be asked without the text, and is not about an example."""
    found = None if reply.cut_short else _A_QUESTION.fullmatch(split_thinking(reply.text)[1].strip())
    if not found:
        return None
    suspects = {word.casefold() for word in _NEEDS_THE_TEXT.findall(found[1])} | NAMES_IN_EXAMPLES & content_words(
        found[1]
    )
    return found[1] if suspects <= content_words(passage) else None


def is_answered(passage: str, question: str, answer: str, style: str) -> bool:
    """Where the passage is silent, a small teacher seldom says so. It repeats the question, or invents."""
    words, known, text = content_words(answer), content_words(passage), passage.casefold()
    own = words - content_words(question)
    if not own or normalised(answer) == UNKNOWN or (style == "short" and 2 * len(own) < len(words)):
        return False
    # A script without spaces gives runs of words.
    return sum(word in known or (not word.isascii() and word in text) for word in own) >= _GROUNDED[style] * len(own)


class Questioning:
    def __init__(self, config: Config, is_a_dry_run: bool) -> None:
        self._config, self._settings, self._is_a_dry_run = config, config.document, is_a_dry_run
        self._teacher = find_teacher(config).require_text()
        self._writer = replace(self._teacher, role="writer")
        if name := self._settings.writer:
            self._writer = find_model(
                config, "writer", "document.writer", name, self._settings.writer_url
            ).require_text()
        self._dropped, self._calls = Counter[str](), list[Calls]()

    def complete(self, files: DataFiles) -> Completed:
        with unchanged(files.train + files.held_out):
            documents = [file for file in files.train if is_a_passage(next(rows_of(file)).fields)]
            held_out = [_with_usual_names(file) for file in files.held_out]
            own = {file.address: _with_usual_names(file) for file in files.train if file not in documents}
            if not documents:
                return Completed(files.with_split(list(own.values()), held_out))
            passages = {row.id: row for file in documents for row in rows_of(file)}
            taken = {normalised(row.fields[QUESTION]) for file in (*own.values(), *held_out) for row in rows_of(file)}
            by_passage = self._answered(self._distinct(self._written(passages.values()), taken))
            silent = [row for key, row in passages.items() if key not in by_passage]
            made = {
                file.address: file_of(file, [one for row in rows_of(file) for one in by_passage.pop(row.id, ())])
                for file in documents
            }
        if not (written := list(filter(None, made.values()))):
            raise InputError(f"No question is left. {self._losses()} Name a stronger model in distill.teacher.")
        train = files.without_erased([*written, *own.values()], "data.train")
        return Completed(files.with_split(train, held_out), self._calls, list(self._warnings(silent)))

    def _most_tokens(self, is_here: object, kind: str) -> int:
        stated = self._config.distill.max_new_tokens
        return min(stated, _TOKENS_HERE[kind]) if is_here else stated

    def _written(self, passages: Iterable[Row]) -> Iterator[_Question]:
        """The writer sees one sentence, so an edit brings new questions only for the sentences that it changes."""
        wanted = [
            (row, Row(row.fields | {SENTENCE: sentence, PHRASE: phrase, DRAW: draw}, row.origin))
            for row in passages
            for sentence, phrase in facts_in(row.fields[PASSAGE])
            for draw in range(self._settings.questions_per_fact)
        ]
        tokens = self._most_tokens(self._writer.model, QUESTION)
        request = Request(view=writers_view(), max_new_tokens=tokens, temperature=_TEMPERATURE)
        replies, calls = Asker(self._config, self._writer, self._is_a_dry_run).ask(request, [row for _, row in wanted])
        self._calls.append(calls)
        for number, ((passage, _), reply) in enumerate(zip(wanted, replies, strict=True), 1):
            if not reply and self._is_a_dry_run:
                yield _Question(passage, f"(question {number} of the writer)", is_a_stand_in=True)
            elif text := reply and question_in(reply, passage.fields[PASSAGE]):
                yield _Question(passage, text)
            else:
                self._dropped["were no question that stands by itself"] += 1

    def _distinct(self, questions: Iterable[_Question], taken: set[str]) -> list[_Question]:
        """Which of equal ones is kept does not depend on the order of the files."""
        listed = list(questions)
        by_hash = sorted(listed, key=lambda one: (text_hash(one.passage.fields[PASSAGE]), one.passage.id, one.text))
        kept = {id(one) for text, one in {normalised(one.text): one for one in by_hash}.items() if text not in taken}
        self._dropped["repeated another"] += len(listed) - len(kept)
        return [one for one in listed if id(one) in kept]

    def _answered(self, questions: list[_Question]) -> dict[int, list[Row]]:
        """By the ids of their passages."""
        style, found = self._settings.answers, defaultdict(list)
        request = Request(
            view=teachers_view(self._config), max_new_tokens=self._most_tokens(self._teacher.model, style)
        )
        so_far = self._calls[0].new if self._writer.endpoint else 0
        replies, calls = Asker(self._config, self._teacher, self._is_a_dry_run, so_far).ask(
            request, [one.row for one in questions]
        )
        self._calls.append(calls._replace(is_upper_bound=any(one.is_a_stand_in for one in questions)))
        for number, (one, reply) in enumerate(zip(questions, replies, strict=True), 1):
            answer = split_thinking(reply.text)[1].strip() if reply and not reply.cut_short else ""
            if not reply and self._is_a_dry_run:
                answer = f"(answer {number} of the teacher)"
            elif not is_answered(one.passage.fields[PASSAGE], one.text, answer, style):
                self._dropped["were not answered from the passage"] += 1
                continue
            found[one.passage.id].append(Row(one.row.fields | {ANSWER: answer, MODEL_LABELLED: answer}, one.row.origin))
        return found

    def _losses(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self._dropped.items() if count)
        return f"Of the writer's questions, {reasons}." if reasons else "The documents have no whole sentence."

    def _warnings(self, silent: list[Row]) -> Iterator[str]:
        if self._dropped.total():
            yield f"{self._losses()} They are dropped."
        if silent:
            yield f"Passages that have no question left are not taught ({len(silent):,}, first: {silent[0].origin})."


def _with_usual_names(file: DataFile) -> DataFile:
    """Of the user's own questions. Reading-comprehension data calls a passage its context."""

    def renamed(row: Row) -> Row:
        fields = with_plain_names(row.fields)
        if not (as_text(fields.get(QUESTION)).strip() and as_text(fields.get(ANSWER)).strip()):
            raise row.error(f"beside documents, a row needs a '{QUESTION}' and an '{ANSWER}'. Add them, or remove it")
        passage = {PASSAGE: fields["context"]} if "context" in fields else {}
        return Row(passage | fields | {QUESTION: as_text(fields[QUESTION])}, row.origin)

    return file_of(file, map(renamed, rows_of(file))) or file
