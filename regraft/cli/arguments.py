"""The commands and their arguments."""

import argparse
from collections.abc import Callable, Container
from pathlib import Path
from typing import NoReturn, get_args

import regraft
from regraft.cli.adapter_arguments import TOOLS
from regraft.config.schema import Dtype
from regraft.errors import InputError

_OVERRIDES = "Any config key can be overridden, as in --train.lr=1e-4. Later files win, and overrides win over files."
_TAKE_OVERRIDES = {"run", "tune", "sweep", "check", "evaluate", "promote", "deploy", "doctor"}
_OWN_PRECISION = "the one it was trained or merged in; for other models bf16 on a GPU, and fp32 on a CPU"

_Commands = dict[str, argparse.ArgumentParser]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser, commands = _parser()
    if not words or words[0] not in _COMMANDS:
        return parser.parse_args(words)
    name, *rest = words
    if name == "adapter":
        return _parse_tool(parser, rest, commands)
    command = commands[name]
    overrides: dict[str, str] = {}
    if name in _TAKE_OVERRIDES:
        rest, overrides = _take_overrides(rest, own_flags=command._option_string_actions)
    # Intermixed, so that a flag may stand between MODEL and what follows it.
    return command.parse_intermixed_args(rest, argparse.Namespace(command=name, overrides=overrides))


def _parse_tool(parser: argparse.ArgumentParser, words: list[str], commands: _Commands) -> argparse.Namespace:
    tool = commands.get(f"adapter {words[0]}") if words else None
    if tool is None:
        return parser.parse_args(["adapter", *words])
    return tool.parse_intermixed_args(words[1:], argparse.Namespace(command="adapter", tool=words[0]))


def _take_overrides(words: list[str], own_flags: Container[str]) -> tuple[list[str], dict[str, str]]:
    overrides: dict[str, str] = {}
    kept, remaining = [], iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if not word.startswith("--") or flag in own_flags:
            kept.append(word)
            continue
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{flag} is not an option, and as an override it needs a value: {flag}=VALUE.")
        overrides.pop(flag[2:], None)  # a repeated key takes its last place in the order
        overrides[flag[2:]] = value
    return kept, overrides


def _parser() -> tuple[argparse.ArgumentParser, _Commands]:
    parser = _Parser(prog="regraft", description="Keeps a fine-tuned model current.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"regraft {regraft.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_arguments) in _COMMANDS.items():
        epilog = _OVERRIDES if name in _TAKE_OVERRIDES else None
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        add_arguments(command)
        if name not in ("ui", "adapter"):
            _json(command)
    return parser, dict(commands.choices) | _add_tools(commands.choices["adapter"])


def _add_tools(command: argparse.ArgumentParser) -> _Commands:
    tools = command.add_subparsers(dest="tool", required=True, metavar="TOOL")
    for name, (summary, add_arguments) in TOOLS.items():
        tool = tools.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for add in (add_arguments, _loading, _json):
            add(tool)
    return {f"adapter {name}": tool for name, tool in tools.choices.items()}


def _json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print one JSON document on standard output")


def _init(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", metavar="DATA", help="a file, folder, glob or URL")
    command.add_argument("--out", type=Path, metavar="FILE", help="a new file (default: DATA's name, with .yaml)")
    command.add_argument("--base", metavar="MODEL", help="a hub id or folder (default: a small model for the task)")


def _run(command: argparse.ArgumentParser) -> None:
    command.add_argument("configs", nargs="+", metavar="CONFIG", help="YAML files")


def _search(command: argparse.ArgumentParser) -> None:
    _run(command)
    command.add_argument("--again", action="store_true", help="repeat the trials of a search that has ended")


def _check(command: argparse.ArgumentParser) -> None:
    _run(command)
    command.add_argument("--show", type=_count, default=3, metavar="N", help="training rows to show (default: 3)")


def _merge(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "source", type=Path, metavar="SOURCE", help="a run folder, a checkpoint, or a PEFT or trainer's folder"
    )
    command.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder for the merged model")
    _precision(command, "the precision it was trained in")
    _loading(command)


def _evaluate(command: argparse.ArgumentParser) -> None:
    _model(command)
    command.add_argument("configs", nargs="*", metavar="CONFIG", help="YAML files that name the rows and the metrics")
    _precision(command, _OWN_PRECISION)


def _predict(command: argparse.ArgumentParser) -> None:
    _model(command)
    command.add_argument("text", nargs="?", metavar="TEXT", help="the prompt's column, or a JSON object of its columns")
    command.add_argument("--file", metavar="FILE", help="a data file of rows, or a .txt file with one TEXT a line")
    command.add_argument("--max-new-tokens", type=_count, default=256, metavar="N", help="default: 256")
    command.add_argument("--out", type=Path, metavar="FILE", help="a .parquet file for an embedder's vectors")
    command.add_argument(
        "--as", dest="role", choices=["query", "passage"], help="default: TEXT is a query, and a file holds passages"
    )
    command.add_argument("--dimensions", type=_count, metavar="N", help="to which an embedder's vectors are cut")
    _precision(command, _OWN_PRECISION)


def _promote(command: argparse.ArgumentParser) -> None:
    _model(command)
    command.add_argument(
        "configs", nargs="*", metavar="CONFIG", help="the name and prompt of a model that regraft did not train"
    )
    command.epilog = "Config keys can be given as flags, as in --name=support."


def _deploy(command: argparse.ArgumentParser) -> None:
    _run(command)
    command.add_argument("--pool", required=True, metavar="NAME", help="a work pool of your Prefect server")
    command.add_argument("--flow", choices=["retrain", "tune", "sweep"], default="retrain", help="default: retrain")
    command.add_argument("--cron", metavar="EXPR", help="the schedule, as in '0 2 * * *' (default: none)")
    command.add_argument("--timezone", default="UTC", metavar="ZONE", help="of the schedule (default: UTC)")
    command.add_argument(
        "--job-variable",
        type=_assignment,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for the pool, as in image=regraft:1 or env.NAME=text; may be repeated",
    )
    command.add_argument(
        "--resubmissions", type=_count, default=3, metavar="N", help="of a run that crashes or is evicted (default: 3)"
    )


def _export(command: argparse.ArgumentParser) -> None:
    _model(command)
    command.add_argument("--out", required=True, metavar="DIR_OR_URL", help="{version} in it becomes the version")
    command.add_argument("--adapter", action="store_true", help="only the adapter, for vLLM's LoRA serving")


def _doctor(command: argparse.ArgumentParser) -> None:
    command.add_argument("configs", nargs="*", metavar="CONFIG", help="YAML files whose storage and precision to check")


def _gc(command: argparse.ArgumentParser) -> None:
    command.add_argument("--yes", action="store_true", help="delete; without it, the files are only listed")


def _name(command: argparse.ArgumentParser) -> None:
    command.add_argument("name", metavar="NAME", help="the config's name")


def _ui(command: argparse.ArgumentParser) -> None:
    command.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, for this machine only")
    command.add_argument("--port", type=int, default=5000, help="default: 5000")


def _model(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a hub id, folder, adapter, run or models:/NAME@champion")
    _loading(command)


def _loading(command: argparse.ArgumentParser) -> None:
    command.add_argument("--base", metavar="MODEL", help="a hub id or folder, in place of the one the adapter names")
    command.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def _precision(command: argparse.ArgumentParser, default: str) -> None:
    command.add_argument("--dtype", choices=["auto", *get_args(Dtype)], default="auto", help=f"default: {default}")


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals) or key == "env":
        raise argparse.ArgumentTypeError("write it as KEY=VALUE, or as env.NAME=VALUE")
    return key, value


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a count such as 5")
    return int(text)


_COMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser], None]]] = {
    "init": ("write a first config for a data file", _init),
    "run": ("train, merge and evaluate a model, and promote it if it is better", _run),
    "check": ("validate the config and data, and show what is trained", _check),
    "tune": ("find the fastest engine settings that fit this machine", _search),
    "sweep": ("find the best settings on a validation split, and run the winner", _search),
    "merge": ("merge an adapter into its base, and verify the files", _merge),
    "evaluate": ("score any model on a config's evaluation rows", _evaluate),
    "predict": ("ask a model in the format that it was trained on", _predict),
    "adapter": ("inspect, resize, combine, import or export adapters", lambda command: None),
    "status": ("show the champion and its history", _name),
    "promote": ("make a model the champion by hand", _promote),
    "rollback": ("go back to the previous champion", _name),
    "deploy": ("run a flow on a schedule, on a Prefect work pool", _deploy),
    "export": ("write a model's files for an inference server", _export),
    "doctor": ("check that this machine is fit to train", _doctor),
    "gc": ("free disk space", _gc),
    "ui": ("open MLflow's UI", _ui),
}
