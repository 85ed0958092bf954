"""What `regraft init` writes for rows with images."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from statistics import median

from regraft.data.formats import Layout, Pair
from regraft.data.readers import DataFile, rows_of
from regraft.data.rows import Row, RowError, plain_name
from regraft.images.marks import IMAGES
from regraft.models.metadata import PromptFormat
from regraft.objectives.interface import ColumnChoice, FirstConfig
from regraft.objectives.sft import first_config as for_text
from regraft.objectives.sft.table_columns import columns_of

_ROWS_SEEN, _WORDS_OF_A_SHORT_ANSWER = 2000, 5
_WITHOUT_A_QUESTION = "Describe the image."


def guess(file: DataFile, stated: ColumnChoice) -> FirstConfig:
    if not file.image_sides:
        return for_text.guess(file, stated)
    rows = list(islice(rows_of(file), _ROWS_SEEN))
    if not (stated.inputs or stated.target):
        with suppress(RowError):
            layout = Layout(PromptFormat(task="chat"))
            return _first_config([layout.cells(row.fields).answer or "" for row in rows])
    templates, columns, unused = _from_columns(rows, stated)
    layout = Layout(PromptFormat(task="completion", prompt=templates["prompt"], completion=templates["completion"]))
    answers = [pair.completion for row in rows if isinstance(pair := layout.read(row.fields), Pair)]
    return replace(_first_config(answers), templates=dict(templates), columns=columns, unused_columns=unused)


def _first_config(answers: list[str]) -> FirstConfig:
    are_short = median(len(answer.split()) for answer in answers) <= _WORDS_OF_A_SHORT_ANSWER
    return FirstConfig("chat", for_text.CHAT_BASE, gate_metric="vqa_accuracy" if are_short else "loss")


def _from_columns(rows: list[Row], stated: ColumnChoice) -> tuple[dict[str, str], ColumnChoice, list[str]]:
    """The keys of `data`, the choice, and the columns that are not used."""
    fields = [row.fields for row in rows]
    own = [name for name in fields[0] if not name.startswith("regraft:")]
    images = next((name for name in own if all(one.get(name, "") == one[IMAGES] for one in fields)), None)
    usable = [
        one for one in columns_of(fields) if one.holds_content and one.path.partition(".")[0] in {*own} - {images}
    ]
    asked = [name for name in stated.inputs if plain_name(name) != plain_name(images or "")]
    given = [for_text.stated_column(name, "--input", rows) for name in asked]
    target = for_text.stated_column(stated.target, "--target", rows) if stated.target else None
    questions = given or ([] if stated.inputs else [one for one in usable if one.is_text and one != target])
    if images and questions and len({one.path for one in (*usable, *given, target) if one}) > 1:
        found = for_text.from_columns(usable, given, target, own)
        if (choice := found.columns) and choice.target:
            templates = {key: str(text).removesuffix("\n") for key, text in found.templates.items()}
            choice = replace(choice, inputs=[images, *choice.inputs])
            return {"images": images, **templates}, choice, [name for name in found.unused_columns if name != images]
    if not (images and (target := target or next(iter(for_text.ranked_targets(usable, None)), None))):
        raise rows[0].error("it has images, but no column with an answer to learn. Add one, or name it with --target")
    templates = {"images": images, "prompt": _WITHOUT_A_QUESTION, "completion": for_text.in_braces(target)}
    return templates, ColumnChoice([images], target.path), [name for name in own if name not in (images, target.path)]
