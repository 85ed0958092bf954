"""A model that is uploaded is a logged model of MLflow's: an output of its run, with its scores linked to it."""

import json
import re
from collections.abc import Iterator, Mapping

from mlflow.entities import LoggedModel, LoggedModelOutput, Metric
from mlflow.utils.time import get_current_time_millis

from regraft.tracking.store import explained, open_client
from regraft.tracking.tags import own_tags, stored_key

_CONTENT, _VERSIONS = "regraft.content", "mlflow.modelVersions"


def logged_models(experiment: str, condition: str | None = None) -> Iterator[LoggedModel]:
    client, token = open_client(), None
    with explained():
        found = client.get_experiment_by_name(experiment)
        while found:
            page = client.search_logged_models([found.experiment_id], condition, page_token=token)
            yield from page
            if not (token := page.token):
                return


def find_logged_model(experiment: str, run_id: str, content: str) -> LoggedModel | None:
    of_the_run = logged_models(experiment, f"source_run_id = '{run_id}'")
    return next((model for model in of_the_run if own_tags(model.tags).get(_CONTENT) == content), None)


def open_logged_model(experiment: str, run_id: str, content: str, params: Mapping[str, str]) -> LoggedModel:
    """There is one for each content, so that no later upload can change a registered version."""
    client = open_client()
    with explained():
        return find_logged_model(experiment, run_id, content) or client.create_logged_model(
            client.get_run(run_id).info.experiment_id,
            re.sub(r"[^\w-]", "-", experiment),  # MLflow allows no dot.
            run_id,
            {stored_key(_CONTENT): content},
            dict(params),
        )


def finish_logged_model(model: LoggedModel) -> None:
    """Once all its files have arrived."""
    client, run_id = open_client(), str(model.source_run_id)
    with explained():
        outputs = client.get_run(run_id).outputs
        if model.model_id not in {one.model_id for one in (outputs.model_outputs if outputs else ())}:
            client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
        client.finalize_logged_model(model.model_id, "READY")


def link_version(model_id: str, name: str, number: int) -> None:
    """A server does this itself, and a database does not."""
    client = open_client()
    with explained():
        known = json.loads(client.get_logged_model(model_id).tags.get(_VERSIONS, "[]"))
        if not any((one["name"], int(one["version"])) == (name, number) for one in known):
            client.set_logged_model_tags(model_id, {_VERSIONS: json.dumps([*known, {"name": name, "version": number}])})


def link_metrics(model: LoggedModel, metrics: Mapping[str, float], step: int, dataset: tuple[str, str]) -> None:
    """They become its run's too. `dataset` is a name and a digest."""
    known, now = {(one.key, one.value, one.dataset_digest) for one in model.metrics or ()}, get_current_time_millis()
    new = [
        Metric(key, value, now, step, model.model_id, *dataset)
        for key, value in metrics.items()
        if (key, value, dataset[1]) not in known
    ]
    with explained():
        open_client().log_batch(str(model.source_run_id), new)
