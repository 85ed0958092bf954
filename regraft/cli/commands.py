"""What each command does. Imports are local, so that `--help` and a config error need not wait for them."""

import logging
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import SecretStr
from rich.console import RenderableType

from regraft.cli import display
from regraft.config import load_config
from regraft.redaction import redact

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Output:
    document: dict[str, Any]
    """For `--json`."""
    display: list[RenderableType]


def run(arguments: Namespace) -> Output:
    config = load_config(arguments.configs, arguments.overrides)
    from regraft.runs.run import rehearse

    rehearse(config)
    from regraft.flows import retrain
    from regraft.flows.server import prefect_server
    from regraft.tracking.store import open_experiment

    open_experiment(config.name)  # A wrong MLFLOW_TRACKING_URI, too, is found before Prefect starts.
    # Prefect stores a flow's parameters, but masks a SecretStr.
    overrides = {key: text if redact(text) == text else SecretStr(text) for key, text in arguments.overrides.items()}
    with prefect_server():
        result = retrain(arguments.configs, overrides)
    return Output(result, display.result(result))


def check(arguments: Namespace) -> Output:
    config = load_config(arguments.configs, arguments.overrides)
    from regraft.data.store import TokenStore
    from regraft.models.tokenizer import load_tokenizer
    from regraft.runs.run import rehearse

    planned = rehearse(config)
    summary, store = planned.data.summary, TokenStore(planned.data.folder)
    for warning in summary.warnings:
        log.warning("%s", warning)
    examples = [store[position] for position in range(min(arguments.show, len(store)))]
    document = {
        "config": config.shareable() | {"task": summary.prompt_format.task},
        "data": summary.counts.model_dump(),
        "plan": {"run": planned.name, "steps": planned.plan.steps, "lr": planned.plan.lr},
        "warnings": summary.warnings,
        "examples": list(map(asdict, examples)),
    }
    if arguments.json:
        return Output(document, [])
    tokenizer = load_tokenizer(planned.base.folder, planned.base.trust_remote_code, summary.vocabulary.new_tokens)
    return Output(document, display.check(document, examples, tokenizer))


def merge(arguments: Namespace) -> Output:
    from regraft.runs.merging import merge_source

    report = merge_source(arguments.source, arguments.out, arguments.dtype, arguments.base, arguments.trust_remote_code)
    document = {"merged_dir": str(arguments.out.resolve()), "merge": report.content()}
    return Output(document, display.merge(document))


def ui(arguments: Namespace) -> None:
    from regraft.tracking import store
    from regraft.tracking.ui import serve_ui

    if store.is_server():
        log.info("MLflow's UI is at %s", store.tracking_uri())
    else:
        serve_ui(arguments.host, arguments.port)


COMMANDS: dict[str, Callable[[Namespace], Output | None]] = {"run": run, "check": check, "merge": merge, "ui": ui}
