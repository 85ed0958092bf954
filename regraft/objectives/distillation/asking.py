"""Asks a teacher about rows, here or on a server. No question is put to it twice."""

import json
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from regraft.config import Config
from regraft.data.rows import Fields, Row, RowError
from regraft.errors import InputError, RegraftError
from regraft.evaluation.runner import shares_for
from regraft.inference.chat_server import Body, ChatServer, Endpoint, RefusedRequestError, Reply
from regraft.inference.eval_model import EvalModel
from regraft.objectives.distillation.replies import Replies, add_reply
from regraft.objectives.distillation.teachers import Teacher
from regraft.objectives.distillation.views import View
from regraft.objectives.interface import Calls
from regraft.records import Record, digest
from regraft.registry.lookup import fetch_weights_of
from regraft.system import folders, jobs
from regraft.system.progress import ShowProgress, progress

log = logging.getLogger(__name__)

DRAW = "regraft:draw"
"""In a row whose reply is sampled, the number that tells it from others of the same prompt."""
_MOST_REFUSED, _SECONDS_BETWEEN_COPIES = 0.05, 60
Shown = Callable[[Fields], object]
"""Gives all that a model sees of a row."""


class Request(Record):
    """What is wanted of each row."""

    view: View
    max_new_tokens: int = 0
    temperature: float = 0.0
    labels: list[str] = []
    """A model that is run here replies with the likeliest of these."""
    worker: str = "regraft.objectives.distillation.worker:write_replies"

    @property
    def identity(self) -> str:
        """Of all but what the model is shown."""
        rendering = self.view.prompt_format.model_dump(include={"task", "chat_template", "chat_template_args"})
        return digest(rendering, self.max_new_tokens, self.temperature, self.labels)


class AskingJob(Record):
    model: EvalModel
    request: Request
    questions: Path
    """A key and a row on each line."""
    replies: Path
    shares: int

    def rows(self, share: int) -> dict[str, Fields]:
        """One process's, by their keys. Neighbours stay together, since they may share a passage."""
        lines = self.questions.read_bytes().splitlines()
        return dict(map(json.loads, lines[len(lines) * share // self.shares : len(lines) * (share + 1) // self.shares]))


class Asked(NamedTuple):
    replies: list[Reply | None]
    """For each row. None if a server refused it, or if it is new in a dry run."""
    calls: Calls


def seed_of(key: str) -> int:
    return int(key[:7], 16)


class Asker:
    def __init__(self, config: Config, teacher: Teacher, is_a_dry_run: bool, calls_so_far: int = 0) -> None:
        self._config, self._teacher, self._is_a_dry_run = config, teacher, is_a_dry_run
        self._replies = Replies(config.name, digest(teacher.identity), config.storage)
        self._calls = calls_so_far

    def ask(self, request: Request, rows: Sequence[Row], shown: Shown | None = None) -> Asked:
        """A row's fields are stored with its reply, so they should be only those that are read."""
        keys = list(self._keys(request, rows, shown or request.view.messages))
        by_key = dict(zip(keys, rows, strict=True))
        with folders.locked(self._replies.file):
            known = self._replies.read()
            if not known.keys() >= by_key.keys():
                self._replies.fetch()
                known = self._replies.read()
            new = {key: row for key, row in by_key.items() if key not in known}
            self._require_allowed(len(new))
            if new and not self._is_a_dry_run:
                self._ask_new(request, new, len(by_key))
                known = self._replies.read()
        calls = Calls(self._teacher.role, self._teacher.name, len(new), len(by_key) - len(new))
        return Asked(list(map(known.get, keys)), calls)

    def _keys(self, request: Request, rows: Sequence[Row], shown: Shown) -> Iterator[str]:
        common = digest(request.identity, self._teacher.endpoint and self._teacher.endpoint.options)
        for row in rows:
            try:
                yield digest(common, shown(row.fields), row.fields.get(DRAW))[:32]
            except RowError as error:
                raise row.error(error) from None

    def _require_allowed(self, count: int) -> None:
        self._calls, most = self._calls + count, self._config.distill.max_calls
        if self._teacher.endpoint and self._calls > most:
            raise InputError(
                f"The {self._teacher.role}, {self._teacher.name}, would take up to {self._calls:,} calls, and "
                f"distill.max_calls is {most:,}. Raise it, or use fewer rows."
            )

    def _ask_new(self, request: Request, new: dict[str, Row], of_all: int) -> None:
        with self._progress() as show:
            if endpoint := self._teacher.endpoint:
                self._ask_server(endpoint, request, new, of_all, show)
            else:
                self._ask_here(request, new, show)

    @contextmanager
    def _progress(self) -> Iterator[ShowProgress]:
        """It also keeps the copy in `storage` current."""
        copied_at = time.monotonic()

        def show_and_copy(done: int, total: int, note: str) -> None:
            nonlocal copied_at
            show(done, total, note)
            if time.monotonic() - copied_at > _SECONDS_BETWEEN_COPIES:
                self._replies.share()
                copied_at = time.monotonic()

        try:
            with progress(self._teacher.role.capitalize()) as show:
                yield show_and_copy
        finally:
            self._replies.share()

    def _ask_server(
        self, endpoint: Endpoint, request: Request, new: dict[str, Row], of_all: int, show: ShowProgress
    ) -> None:
        def are_too_many(failures: list[RegraftError]) -> bool:
            """One row that a server will never take must not stop every night."""
            return len(failures) > max(_MOST_REFUSED * of_all, min(1, of_all - 1)) or not all(
                isinstance(one, RefusedRequestError) for one in failures
            )

        def keep(number: int, reply: Reply) -> None:
            add_reply(self._replies.file, keys[number], new[keys[number]].fields, reply)

        keys, server = list(new), ChatServer(endpoint, self._config.evaluate.log_text, are_too_many)
        for done in server.ask([_body(request, key, row.fields) for key, row in new.items()], keep):
            show(done, len(keys), "replies")
        if server.failures:
            log.warning("%d requests were refused. %s", len(server.failures), server.failures[0])

    def _ask_here(self, request: Request, new: dict[str, Row], show: ShowProgress) -> None:
        model = self._teacher.model
        assert model
        fetch_weights_of(model)
        environments = shares_for([model])
        with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
            with (questions := Path(scratch, "questions.jsonl")).open("w", encoding="utf-8") as lines:
                lines.writelines(json.dumps([key, row.fields]) + "\n" for key, row in new.items())
            job = AskingJob(
                model=model, request=request, questions=questions, replies=self._replies.file, shares=len(environments)
            )
            jobs.run_job(
                f"The {self._teacher.role}", request.worker, job, lambda event: show(*event.values()), environments
            )


def _body(request: Request, key: str, fields: Fields) -> Body:
    sampling = {"temperature": request.temperature, "seed": seed_of(key)} if request.temperature else {}
    return {"messages": request.view.messages(fields), "max_tokens": request.max_new_tokens} | sampling
