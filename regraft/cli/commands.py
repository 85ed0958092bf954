"""What each command does. Imports are local, so that `--help` and a config error need not wait for them."""

import logging
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType

from regraft.cache import using_cache
from regraft.cli import display, operations, registry, scores, searches
from regraft.cli.running import run_flow
from regraft.config import Config, load_config
from regraft.config.carrying import carry_config
from regraft.config.loading import load_config_without_training
from regraft.config.spaces import sweep_space, tune_space
from regraft.errors import InputError
from regraft.objectives.interface import PredictRequest

if TYPE_CHECKING:
    from regraft.promotion.by_hand import Change
    from regraft.promotion.locating import Loading

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Output:
    document: dict[str, Any]
    """For `--json`."""
    display: list[RenderableType]
    exit_status: int = 0


def run(arguments: Namespace) -> Output | None:
    config = load_config(arguments.configs, arguments.overrides)
    result = run_flow("retrain", config, arguments.configs, arguments.overrides)
    return None if result is None else Output(result, display.result(result))


def tune(arguments: Namespace) -> Output | None:
    config = load_config(arguments.configs, arguments.overrides | {"train.tune": True})
    tune_space(config)
    result = run_flow("tune", config, arguments.configs, arguments.overrides, again=arguments.again)
    return None if result is None else Output(result, searches.tune(result))


def sweep(arguments: Namespace) -> Output | None:
    config = load_config(arguments.configs, arguments.overrides)
    sweep_space(config)
    result = run_flow("sweep", config, arguments.configs, arguments.overrides, again=arguments.again)
    return None if result is None else Output(result, searches.sweep(result))


@using_cache()
def check(arguments: Namespace) -> Output:
    config = load_config(arguments.configs, arguments.overrides)
    from regraft.cli.checking import check_config

    return Output(*check_config(config, arguments.show))


@using_cache()
def init(arguments: Namespace) -> Output:
    from regraft.cli.first_config import write_config

    document = write_config(arguments.data, arguments.out, arguments.base)
    log.info(
        "Wrote %s. Next, 'regraft check' it to see what is trained, and 'regraft run' it.", document["config_file"]
    )
    return Output(document, [display.Verbatim(document["text"].rstrip())])


@using_cache()
def merge(arguments: Namespace) -> Output:
    from regraft.runs.merging import merge_source

    report = merge_source(arguments.source, arguments.out, arguments.dtype, arguments.base, arguments.trust_remote_code)
    document = {"merged_dir": str(arguments.out.resolve()), "merge": report.content()}
    return Output(document, display.merge(document))


@using_cache()
def evaluate(arguments: Namespace) -> Output:
    config = load_config_without_training(arguments.configs, arguments.overrides)
    if not (config.data.eval or config.data.train):
        raise InputError("There are no rows to evaluate on. Set data.eval, in a config file or as --data.eval=FILE.")
    from regraft.evaluation.scores import EvalFolder
    from regraft.promotion.locating import locate
    from regraft.runs.result import Evaluation
    from regraft.runs.standalone import evaluate_model

    folder = evaluate_model(locate(arguments.model, _loading(arguments, config)), config)
    document = {"eval_dir": str(folder), **Evaluation.read(EvalFolder(root=folder), ("candidate",)).model_dump()}
    return Output(document, scores.evaluation(document))


@using_cache()
def predict(arguments: Namespace) -> Output:
    if (arguments.text is None) == (arguments.file is None):
        raise InputError("Give either a TEXT to answer or --file. See 'regraft predict --help'.")
    if not arguments.max_new_tokens:
        raise InputError("--max-new-tokens is 0, which leaves no room for an answer. Raise it.")
    from regraft.promotion.locating import find_version, locate, of_version

    # The alias is read once, so the stamp is true even if the champion changes meanwhile.
    version = find_version(arguments.model) if arguments.model.startswith("models:") else None
    model = of_version(version, _loading(arguments)) if version else locate(arguments.model, _loading(arguments))
    given = {key: getattr(arguments, key) for key in ("text", "file", "max_new_tokens", "out", "role", "dimensions")}
    request = PredictRequest(**given, registered_as=(version.name, version.number) if version else None)
    document, lines = model.objective.predict(model, request)
    return Output(document, list(map(display.Verbatim, lines)))


@using_cache()
def adapter(arguments: Namespace) -> Output:
    from regraft.cli.adapter_tools import TOOLS

    record, shown = TOOLS[arguments.tool](arguments, _loading(arguments))
    return Output(record.model_dump(mode="json"), shown)


def status(arguments: Namespace) -> Output:
    from regraft.promotion.status import read_status

    document = read_status(arguments.name)
    return Output(document, registry.status(document))


@using_cache()
def promote(arguments: Namespace) -> Output:
    config = load_config_without_training(arguments.configs, arguments.overrides)
    from regraft.promotion.by_hand import Request, promote_by_hand

    name = config.name if "name" in config.model_fields_set or arguments.configs else None
    return _changed("promoted", promote_by_hand(Request(arguments.model, _loading(arguments, config), config, name)))


def rollback(arguments: Namespace) -> Output:
    from regraft.promotion.by_hand import roll_back

    return _changed("rolled-back", roll_back(arguments.name))


def _changed(event: str, change: "Change") -> Output:
    from regraft.flows.announcing import announce

    announce(event, change)
    return Output(change.model_dump(), registry.change(change.model_dump()))


def deploy(arguments: Namespace) -> Output:
    config = carry_config(arguments.configs, arguments.overrides)
    from regraft.flows import deploying

    variables = operations.job_variables(arguments.job_variable)
    placement = deploying.Placement(
        arguments.pool, arguments.cron, arguments.timezone, variables, arguments.resubmissions, arguments.flow
    )
    document = deploying.deploy(config, placement)
    return Output(document, operations.deployment(document))


@using_cache()
def export(arguments: Namespace) -> Output:
    from regraft.serving.export import export as export_model

    exported = export_model(
        arguments.model, arguments.out, "adapter" if arguments.adapter else "model", _loading(arguments)
    )
    return Output(exported.content(), operations.export(exported.content()))


def doctor(arguments: Namespace) -> Output:
    config = load_config_without_training(arguments.configs, arguments.overrides)
    from regraft.doctor.examination import examine

    checks = [check.model_dump() for check in examine(config)]
    document = {"ok": all(check["status"] != "failed" for check in checks), "checks": checks}
    return Output(document, operations.examination(document), exit_status=0 if document["ok"] else 1)


def gc(arguments: Namespace) -> Output:
    from regraft.scheduling.retention import collect_garbage

    cleanup = collect_garbage(for_real=arguments.yes)
    document = {
        "deleted": cleanup.for_real,
        "bytes": sum(cleanup.freed.values()),
        "paths": [{"path": str(path), "bytes": size} for path, size in cleanup.freed.items()],
        "kept": [{"path": str(path), "reason": reason} for path, reason in cleanup.spared.items()],
    }
    return Output(document, operations.garbage(document))


def ui(arguments: Namespace) -> None:
    from regraft.tracking import store
    from regraft.tracking.ui import serve_ui

    if store.is_server():
        log.info("MLflow's UI is at %s", store.tracking_uri())
    else:
        serve_ui(arguments.host, arguments.port)


def _loading(arguments: Namespace, config: Config | None = None) -> "Loading":
    from regraft.promotion.locating import Loading

    trusted = arguments.trust_remote_code or bool(config and config.model.trust_remote_code)
    return Loading(getattr(arguments, "dtype", "auto"), arguments.base, trusted)


COMMANDS: dict[str, Callable[[Namespace], Output | None]] = {
    command.__name__: command
    for command in (
        *(init, run, check, tune, sweep, merge, evaluate, predict, adapter),
        *(status, promote, rollback, deploy, export, doctor, gc, ui),
    )
}
