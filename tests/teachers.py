"""Teachers: a tiny model that differs from the base, and a server that replies by a function."""

import json
from contextlib import contextmanager

from regraft import load_config
from regraft.data.readers import rows_of
from regraft.runs.validation import RunInputs

from servers import serve
from tiny import save_base


def save_teacher(folder, **settings):
    return save_base(folder, **{"hidden_size": 48, "initializer_range": 0.3} | settings)


@contextmanager
def serve_teacher(reply):
    """Yields the overrides that name it, and the requests. `reply` gives a text or a status for a message."""
    requests = []

    def respond(path, request):
        requests.append(body := json.loads(request.body) | {"key": request.headers.get("Authorization")})
        if isinstance(said := reply(body["messages"][-1]["content"]), int):
            return said, {}, b"no"
        ending = "length" if said.endswith("…") else "stop"
        choice = {"message": {"content": said.removesuffix("…")}, "finish_reason": ending}
        return 200, {}, json.dumps({"choices": [choice]}).encode()

    with serve(respond) as url:
        yield {"distill.teacher": "large", "distill.url": f"{url}/v1"}, requests


def inputs_of(config_file, overrides):
    return RunInputs(load_config(config_file, {"data.eval": None} | overrides))


def fields_of(files):
    return [row.fields for file in files for row in rows_of(file)]


def flags(overrides):
    return [f"--{key}={'null' if value is None else value}" for key, value in overrides.items()]
