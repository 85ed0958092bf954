"""Writes the config reference and the JSON Schema from the config's classes, and the commands from the parser."""

import ast
import inspect
import json
import re
from argparse import ArgumentParser
from collections.abc import Iterator
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import Any

from regraft.cli.main import PURPOSES, build_parser
from regraft.config import Config, keys
from regraft.config.overrides import REFERENCE
from regraft.config.schema.evaluation import Guard, SetConfig, SuiteConfig
from regraft.config.schema.types import Section

ROOT = Path(__file__).parents[1]
INTRODUCTION = """<!-- Written by `make reference`. Edit the docstrings in regraft/config/ instead. -->

# Config reference

This page lists every config key with its default. A dotted name stands for nested YAML, so `train.lr` is set like this:

```yaml
train:
  lr: 3e-4
```

You can also set it on the command line, as `--train.lr=3e-4`. A key with an empty default is unset. A run needs only
`model.base` and `data.train`, plus templates if your columns have no [well-known layout](data.md#layouts).
[Config](config.md) explains files, overrides and secrets.
"""
COMMANDS_INTRODUCTION = """<!-- Written by `make reference`. Edit the arguments in regraft/cli/ instead. -->

# Commands

This page has what `regraft COMMAND --help` prints. [Runs](runs.md#commands) explains `--json` and the exit status.
"""
SECTIONS: dict[keys.Key, type[Section]] = {
    (): Config,
    **{key: kind for key, kind in keys.ANNOTATIONS.items() if keys.is_section(key)},
}
ITEMS: dict[keys.Key, type[Section]] = {("gate", "guards[]"): Guard, ("evaluate", "suites[]"): SuiteConfig}
# What a config may hold beside the type that pydantic ends up with.
A_REFERENCE = {"type": "string", "pattern": re.sub(r"\?P<\w+>", "", REFERENCE.pattern)}
OTHER_SPELLINGS = {
    "train.deepspeed": [{"type": "string"}],
    "train.precision": [{"enum": ["float32", "bfloat16"]}],
    "merge.dtype": [{"enum": ["float32", "bfloat16", "float16"]}],
    "lora.layers": [{"type": ["integer", "array"]}],
    "evaluate.templates": [{"type": "array"}],
}


def meanings(section: type[Section]) -> dict[str, str]:
    """pydantic could read these docstrings too, but every command would then wait for that."""
    body = ast.parse(inspect.getsource(section)).body[0].body
    return {
        field.target.id: " ".join(following.value.value.split())
        for field, following in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def table(prefix: keys.Key, section: type[Section]) -> Iterator[str]:
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for name, field in section.model_fields.items():
        if (*prefix, name) not in SECTIONS:
            default = "required" if field.is_required() else shown(field.default)
            yield f"| `{'.'.join((*prefix, name))}` | {default} | {meanings(section)[name]} |"


def shown(default: Any) -> str:
    text = f"{default:g}" if isinstance(default, float) else json.dumps(default).strip('"')
    return "" if default is None else f"`{text}`"


def reference() -> str:
    parts = [INTRODUCTION]
    for prefix, section in SECTIONS.items():
        introduction = [f"## {'.'.join(prefix)}\n"] if prefix else []
        introduction += [" ".join(section.__doc__.split()) + "\n"] if section.__doc__ else []
        parts += [*introduction, *table(prefix, section), ""]
        for key in (key for key in ITEMS if key[:-1] == prefix):
            parts += [f"Each {key[-1].removesuffix('s[]')} is a mapping:\n", *table(key, ITEMS[key]), ""]
    return "\n".join(parts)


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    for prefix, section in (SECTIONS | ITEMS).items():
        own = schema["$defs"].get(section.__name__, schema)
        for name, meaning in meanings(section).items():
            own["properties"][name] = as_written((*prefix, name), own["properties"][name], meaning)
        if prefix not in ITEMS:
            own.pop("required", None)  # Any one file may be a layer.
            own["patternProperties"] = {r"\.": {}}  # train.lr: 1e-4
    schema["$defs"][SetConfig.__name__].pop("type")  # A set may be just its path.
    schema["$defs"][SuiteConfig.__name__].pop("type")  # And a suite its task.
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "regraft"}


def as_written(key: keys.Key, checked: dict[str, Any], meaning: str) -> dict[str, Any]:
    kinds = checked.get("anyOf") or [{name: checked[name] for name in checked if name not in ("default", "title")}]
    commas = [{"type": "string"}] if keys.takes_list(key) else []
    return {
        "description": re.sub(r"\[(.*?)\]\(.*?\)", r"\1", meaning),
        **({"default": checked["default"]} if "default" in checked else {}),
        "anyOf": [*kinds, *OTHER_SPELLINGS.get(".".join(key), []), *(commas or [A_REFERENCE])],
    }


def commands() -> str:
    parsers, parts = build_parser()[1], [COMMANDS_INTRODUCTION]
    for purpose, names in PURPOSES.items():
        parts.append(f"## {purpose}\n")
        for name, parser in (item for own in names for item in parsers.items() if item[0].split()[0] == own):
            parts += [] if parser._subparsers else command(name, parser)
    return "\n".join(parts)


def command(name: str, parser: ArgumentParser) -> Iterator[str]:
    usage = " ".join(parser.format_usage().split()[1:]).replace(" [-h]", "")
    about = f"{parser.description[0].upper()}{parser.description[1:]}. {parser.epilog or ''}".strip()
    yield f"### regraft {name}\n\n{about}\n\n```text\n{usage}\n```\n\n| Argument | Meaning |\n|---|---|"
    for action in parser._actions[1:]:
        value = "" if action.nargs == 0 else action.metavar or ", ".join(action.choices or [action.dest.upper()])
        yield f"| `{' '.join([*action.option_strings, value]).strip()}` | {escape(action.help or '', quote=False)} |"
    yield ""


def files() -> dict[Path, str]:
    return {
        ROOT / "docs" / "reference.md": reference(),
        ROOT / "docs" / "commands.md": commands(),
        ROOT / "configs" / "regraft.schema.json": json.dumps(json_schema(), indent=2) + "\n",
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
