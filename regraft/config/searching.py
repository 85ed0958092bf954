"""The config keys of the two searches: `regraft tune` and `regraft sweep`."""

from typing import Annotated, Literal

from pydantic import Field

from regraft.config.judging import Metric
from regraft.config.types import Auto, Count, FreeForm, Positive, Removable, Section

SpaceByKey = Annotated[FreeForm, Removable]
"""By dotted config key: a list of choices, a range, or the one value that every trial takes."""


class TuneConfig(Section):
    space: SpaceByKey = {}
    steps: Count | Auto = "auto"
    trial_minutes: Positive = 10.0
    budget_minutes: Positive = 60.0
    exhaustive: bool = False


class SweepConfig(Section):
    space: SpaceByKey = {}
    method: Literal["grid", "random", "tpe"] | Auto = "auto"
    trials: Count | Auto = "auto"
    metric: Metric | None = None
    validation_fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    stop_early: bool = True
    parallel: Count | Auto = "auto"
