"""The commands and their arguments."""

import argparse
from pathlib import Path
from typing import NoReturn, get_args

import regraft
from regraft.config.schema import Dtype
from regraft.errors import InputError

_OVERRIDES = "Any config key can be overridden, as in --train.lr=1e-4. Later files win, and overrides win over files."
_OWN_FLAGS = {"run": {"--json", "--help"}, "check": {"--json", "--help", "--show"}}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")


def parse_arguments(words: list[str]) -> argparse.Namespace:
    words, overrides = _take_overrides(words)
    arguments = _parser().parse_args(words)
    arguments.overrides = overrides
    return arguments


def _take_overrides(words: list[str]) -> tuple[list[str], dict[str, str]]:
    if not words or words[0] not in _OWN_FLAGS:
        return words, {}
    overrides: dict[str, str] = {}
    kept, remaining = [], iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if not word.startswith("--") or flag in _OWN_FLAGS[words[0]]:
            kept.append(word)
            continue
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{flag} is not an option, and as an override it needs a value: {flag}=VALUE.")
        overrides.pop(flag[2:], None)  # a repeated key takes its last place in the order
        overrides[flag[2:]] = value
    return kept, overrides


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="regraft", description="Keeps a fine-tuned model current.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"regraft {regraft.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="train, merge, evaluate and log to MLflow", epilog=_OVERRIDES)
    check = commands.add_parser(
        "check", help="validate the config and data, and show what is trained", epilog=_OVERRIDES
    )
    for command in (run, check):
        command.add_argument("configs", nargs="+", metavar="CONFIG", help="YAML files")
    check.add_argument("--show", type=_count, default=3, metavar="N", help="training rows to show (default: 3)")

    merge = commands.add_parser("merge", help="merge an adapter into its base, and verify the files")
    merge.add_argument("source", type=Path, metavar="SOURCE", help="a run folder, a checkpoint or a PEFT adapter")
    merge.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder for the merged model")
    dtypes = ["auto", *get_args(Dtype)]
    merge.add_argument("--dtype", choices=dtypes, default="auto", help="default: the precision it was trained in")
    merge.add_argument("--base", metavar="MODEL", help="a hub id or folder, in place of the one the adapter names")
    merge.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the base")

    for command in (run, check, merge):
        command.add_argument("--json", action="store_true", help="print one JSON document on standard output")

    ui = commands.add_parser("ui", help="open MLflow's UI")
    ui.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, for this machine only")
    ui.add_argument("--port", type=int, default=5000, help="default: 5000")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a count such as 5")
    return int(text)
