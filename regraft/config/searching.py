"""The config keys of the two searches: `regraft tune` and `regraft sweep`."""

from typing import Annotated, Literal

from pydantic import Field

from regraft.config.judging import Metric
from regraft.config.types import Auto, Count, FreeForm, Positive, Removable, Section

SpaceByKey = Annotated[FreeForm, Removable]
"""By dotted config key: a list of choices, a range, or the one value that every trial takes."""


class TuneConfig(Section):
    """The [search](tuning.md#regraft-tune) for the fastest engine settings."""

    space: SpaceByKey = {}
    """Choices for engine settings. Left out, whatever is on `auto`."""
    steps: Count | Auto = "auto"
    """Timed steps in a trial. `auto` is 3 to 20: enough for 200,000 tokens on a GPU, or 2,000 on a CPU."""
    trial_minutes: Positive = 10.0
    """After which a trial is ended."""
    budget_minutes: Positive = 60.0
    """For all trials together, also across a resume."""
    exhaustive: bool = False
    """Try every valid, distinct combination, whatever the estimate says."""


class SweepConfig(Section):
    """The [search](tuning.md#regraft-sweep) for the best model. Only another winner retrains anything."""

    space: SpaceByKey = {}
    """Choices and ranges, by config key. A sweep needs it."""
    method: Literal["grid", "random", "tpe"] | Auto = "auto"
    """`grid`, `random` or `tpe`."""
    trials: Count | Auto = "auto"
    """`auto` is 20, or all of a `grid`."""
    metric: Metric | None = None
    """What selects on the validation rows, in place of `gate.metric`."""
    validation_fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """Of the training rows."""
    stop_early: bool = True
    """Whether weak trials are stopped before their last step."""
    parallel: Count | Auto = "auto"
    """Trials at a time. `auto` is as many as the GPUs allow, or 1 on a CPU."""
