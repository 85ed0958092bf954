"""A user's own metric: `function(prediction, reference)`, which may also take `prompt` and `row`."""

import importlib
import inspect
import logging
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import util
from pathlib import Path
from types import ModuleType
from typing import Any

from regraft.config.schema.evaluation import metric_name
from regraft.errors import InputError, first_line
from regraft.evaluation.results import Metric, Outcome, mean_metric
from regraft.records import file_digest
from regraft.redaction import may_quote, quoted
from regraft.system.folders import user_path
from regraft.system.silence import watched

log = logging.getLogger(__name__)

_OPTIONAL = ("prompt", "row")


def custom_metric(path: str) -> Metric:
    function = find_function(path)
    extras = extra_arguments(function, path)

    def score(outcome: Outcome) -> float:
        arguments = {name: getattr(outcome, name) for name in extras}
        with watched(f"The metric {path}", may_loop=True):
            try:
                value = float(function(outcome.prediction, outcome.reference, **arguments))
                if not math.isfinite(value):
                    raise ValueError(f"it returned {value}")
            except Exception as error:
                raise _failure(path, outcome, error) from None
        return value

    return mean_metric(metric_name(path), score, higher_is_better=getattr(function, "higher_is_better", True), span=0)


def _failure(path: str, outcome: Outcome, error: Exception) -> InputError:
    """The function's own message may quote the row."""
    log.debug("The metric %s failed on the answer %r.", path, outcome.prediction, exc_info=error)
    where = f"the answer {quoted(outcome.prediction)}" if may_quote() else f"the row {outcome.row_id}"
    cause = f": {first_line(error)}" if may_quote() else ", whose message is in debug.log"
    return InputError(
        f"The metric {path} failed on {where} with {type(error).__name__}{cause}. Make it return a number for any text."
    )


def source_digest(path: str) -> str | None:
    """So that scores are made again when the function's file changes."""
    file = getattr(_module(path.rpartition(":")[0]), "__file__", None)
    return file_digest(Path(file)) if file else None


def takes_the_row(path: str) -> bool:
    return is_a_trl_reward(function := find_function(path)) or "row" in extra_arguments(function, path)


def is_a_trl_reward(function: Callable[..., Any]) -> bool:
    """Such a function takes lists, by name."""
    with suppress(TypeError, ValueError):
        return bool({"prompts", "completions", "completion_ids"} & inspect.signature(function).parameters.keys())
    return False


def find_function(path: str) -> Callable[..., Any]:
    where, _, name = path.rpartition(":")
    function: Callable[..., Any] | None = getattr(_module(where), name, None)
    if not callable(function):
        raise InputError(f"The metric {path}: {where} has no function '{name}'. Check the name.")
    return function


def _module(where: str) -> ModuleType:
    try:
        if where.endswith(".py"):
            return _run_file(user_path(where), file_digest(user_path(where)))
        _search_also(Path.cwd())
        return importlib.import_module(where)
    except Exception as error:  # The user's code can raise anything.
        raise InputError(
            f"Cannot import {where} for a metric: {type(error).__name__}: {first_line(error)}. "
            "Put its file beside the config, or install its package."
        ) from None


@cache
def _run_file(file: Path, content: str) -> ModuleType:
    """Under a name of its own, since the file may be called like an installed module, or have changed."""
    spec = util.spec_from_file_location(f"regraft_metric_{content[:12]}", file)
    assert spec
    _search_also(file.parent)
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    exec(compile(file.read_bytes(), file, "exec"), module.__dict__)  # Cached bytecode can miss a quick edit.
    return module


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def extra_arguments(function: Callable[..., Any], path: str) -> list[str]:
    try:
        signature = inspect.signature(function)
        extras = [name for name in _OPTIONAL if name in list(signature.parameters)[2:]]
        signature.bind("prediction", "reference", **dict.fromkeys(extras))
    except (TypeError, ValueError):
        raise InputError(
            f"The metric {path} has other parameters than regraft passes. "
            "Define it as function(prediction, reference), optionally followed by prompt and row."
        ) from None
    return extras
