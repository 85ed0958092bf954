"""What all tasks share: retries, notes of reuse, and the events that docs/scheduling.md lists."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.events import emit_event
from prefect.runtime import task_run
from prefect.states import Completed
from prefect.utilities.annotations import quote

from regraft.errors import TransientError
from regraft.records import Record
from regraft.redaction import redact
from regraft.system.progress import observed_by
from regraft.system.silence import watched
from regraft.tasks.progress_bar import ProgressBar

P = ParamSpec("P")
R = TypeVar("R")
_RETRY_DELAYS_SECONDS = [2.0, 10.0]
reused_tasks: ContextVar[dict[str, bool]] = ContextVar("reused_tasks")
"""For each task of the current flow run, whether it found its output in place."""


class _Step(Task[P, R]):
    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """Nearly all take the run, so the lines that Prefect would draw for their inputs only hide their order."""
        call: Callable[..., Any] = super().__call__
        return call(*map(quote, arguments), **named)


def regraft_task(title: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    """`title` is for Prefect's UI, and the function's name for result.json.

    It is tried again only after a failure that may pass. Prefect's cache is off: it keys a path by name, not content.
    """

    def as_a_task(function: Callable[P, R]) -> Task[P, R]:
        @wraps(function)
        def within_the_limit(*arguments: P.args, **named: P.kwargs) -> R:
            with watched(f"The step {task_run.task_name}"), ProgressBar() as bar, observed_by(bar.show):
                return function(*arguments, **named)

        return _Step(
            within_the_limit,
            name=function.__name__,
            task_run_name=title,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(_RETRY_DELAYS_SECONDS),
            retry_delay_seconds=_RETRY_DELAYS_SECONDS,
            retry_condition_fn=_may_pass,
        )

    return as_a_task


def completed(result: Record, sentence: str) -> dict[str, Any]:
    """A flow's final state. Prefect gives whoever has called the flow the state's data."""
    return cast("dict[str, Any]", Completed(message=redact(sentence), data=result.model_dump(mode="json")))


def note_reuse(reused: bool, task_name: str | None = None) -> None:
    """A task that runs several times counts as reused only if it always was."""
    notes, name = reused_tasks.get({}), task_name or task_run.task_name
    notes[name] = reused and notes.get(name, True)


def _may_pass(task: Any, task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError)


def emit(what: str, name: str, version: int | None = None, **payload: Any) -> None:
    resource = {"prefect.resource.id": f"regraft.model.{name}", "prefect.resource.name": name}
    if version:
        payload |= {"version": version, "model_uri": f"models:/{name}/{version}"}
    emit_event(f"regraft.{what}", resource, payload={"name": name, **payload})
