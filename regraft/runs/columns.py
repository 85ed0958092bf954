"""Which columns of the data a config reads. The others never call for a run, and never go to MLflow."""

import re

from regraft.config import Config
from regraft.config.schema.evaluation import SetConfig, names_a_function, names_a_model
from regraft.config.schema.training import DataConfig
from regraft.data.row_ids import ALL_COLUMNS
from regraft.data.rows import columns_in, plain_name
from regraft.evaluation.metrics.custom import takes_the_row
from regraft.evaluation.slices import sliced_by
from regraft.objectives.interface import Objective
from regraft.runs.scorers import named_metrics


def used_columns(config: Config, objective: Objective, set_name: str | None = None) -> str:
    """A regular expression. A set without templates may be read as the training data is, or by its own layout."""
    data, own = config.data, config.evaluate.sets.get(set_name or "")
    sections: list[DataConfig | SetConfig] = [data, own] if own else [data]
    templates = [text for one in sections for text in one.all_templates] + objective.own_templates(config)
    named = [column for text in [*templates, *config.evaluate.templates.values()] for column in columns_in(text)]
    named += sliced_by(config.evaluate, config.gate, set_name or None)
    named += filter(None, [data.split_by_date, *(one.group_by for one in sections)])
    return "|".join([*column_patterns(named), objective.layout_columns(bool(sections[-1].prompt or sections[-1].text))])


def column_patterns(columns: list[str]) -> list[str]:
    """A path such as `answers.text` needs the column that it begins with."""
    return sorted({re.escape(plain_name(name)) for column in columns for name in (column, column.partition(".")[0])})


def columns_that_matter(config: Config, objective: Objective, set_name: str | None = None) -> str:
    """A metric or reward that is given the whole row may read any of them, and so may a model's own template."""
    names = [*named_metrics(config), *objective.rewards(config)]
    reads_any = any(names_a_model(name) or (names_a_function(name) and takes_the_row(name)) for name in names)
    return ALL_COLUMNS if reads_any else used_columns(config, objective, set_name)
