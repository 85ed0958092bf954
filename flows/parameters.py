"""The flows' parameters, as a deployment's form in Prefect's UI shows them."""

from typing import Annotated, Any

from pydantic import Field

Force = Annotated[bool, Field(description="Go ahead although nothing is new, or the data has shrunk.")]
TrainingData = Annotated[str | None, Field(description="A file, folder or URL to train on, in place of data.train.")]
Epochs = Annotated[float | None, Field(description="In place of train.epochs.", gt=0)]
LearningRate = Annotated[float | None, Field(description="In place of train.lr.", gt=0)]
Overrides = Annotated[
    dict[str, Any] | None,
    Field(description='Any config keys for this run, such as {"lora.rank": 32}.'),
]
Files = Annotated[list[str] | None, Field(description="YAML files on the worker. Later ones win.")]
WholeConfig = Annotated[
    dict[str, Any] | None,
    Field(description="All else is layered on this. The worker resolves ${NAME}."),
]
Resubmissions = Annotated[int, Field(description="How often a run is submitted again after a crash or an eviction.")]
Again = Annotated[bool, Field(description="Repeat the trials, although this search has ended before.")]
_TITLES = {
    "force": "Force a run",
    "again": "Search again",
    "data": "Training data",
    "epochs": "Epochs",
    "learning_rate": "Learning rate",
    "overrides": "Other settings",
    "configs": "Config files",
    "resubmissions": "Resubmissions",
    "config": "Config",
}


def form_of(schema: dict[str, Any]) -> dict[str, Any]:
    """With titles, which Prefect drops, and with the fields that people change first."""
    places = {name: {"title": title, "position": place} for place, (name, title) in enumerate(_TITLES.items())}
    return schema | {"properties": {name: own | places[name] for name, own in schema["properties"].items()}}
