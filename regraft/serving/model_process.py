"""The child process that holds one version. Each request is a connection to its socket, with JSON on each line.

A process for each version gives all of its memory back when it is replaced, and cannot take the server down with it.
"""

import json
import logging
import os
import signal
import socketserver
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from typing import Any

import torch

from regraft.data.rows import RowError
from regraft.errors import InputError, RegraftError, first_line
from regraft.inference.loading import LoadedModel
from regraft.inference.scheduling import MODEL_THREAD
from regraft.models.base import read_shape
from regraft.serving.engines import ENGINES
from regraft.serving.hosted import GPU_MEMORY, STOP, ModelJob, Ready
from regraft.serving.responding import Call, Events, Hosting, Responder, TooLongError

log = logging.getLogger(__name__)

_SHADOWS_NICENESS, _SECONDS_BETWEEN_PIECES = 10, 0.5


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads, request_queue_size = True, 4096
    responder: Responder

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(ConnectionError), request.makefile("rb") as lines:  # The client may have gone.
            if (line := lines.readline()) == STOP:
                self.shutdown()
            elif line == GPU_MEMORY:
                request.sendall(json.dumps(_free_gpu_memory()).encode())
            elif line:
                with closing(_events(self.responder, line)) as events:
                    for event in events:
                        request.sendall(json.dumps(event).encode() + b"\n")


def host(job: ModelJob) -> Iterator[Ready]:
    for ignored in (signal.SIGINT, signal.SIGTERM):  # They may go to the whole group, and the front has to drain.
        signal.signal(ignored, lambda *_: None)
    os.nice(_SHADOWS_NICENESS * job.is_a_shadow)
    model, objective = job.eval_model, job.eval_model.objective
    loaded = LoadedModel(model, objective.head)
    positions = read_shape(model.folder, model.title, model.trust_remote_code).max_positions
    most_tokens = min(job.most_tokens, positions or job.most_tokens)
    outside = ENGINES[job.engine](loaded, job.files, most_tokens) if job.engine in ENGINES else nullcontext()
    with outside as engine, _Server(str(job.socket), socketserver.BaseRequestHandler) as server:
        server.responder = MODEL_THREAD.submit(objective.responder, loaded, Hosting(most_tokens, engine)).result()
        list(server.responder.respond(server.responder.probe))
        if not engine:
            MODEL_THREAD.submit(_require_finite, loaded).result()
        yield Ready()
        server.serve_forever(poll_interval=0.1)


def _require_finite(loaded: LoadedModel) -> None:
    """Greedy decoding would find a token even among NaNs."""
    if not all(weight.is_meta or weight.sum(dtype=torch.float32).isfinite() for weight in loaded.model.parameters()):
        raise InputError(f"The weights of {loaded.eval_model.title} are not finite. Promote another version.")


def _events(responder: Responder, line: bytes) -> Events:
    try:
        if (call := Call.model_validate_json(line)).route not in responder.routes:
            routes = ", ".join(f"/v1/{route}" for route in responder.routes)
            raise InputError(f"This model does not answer on /v1/{call.route}. Use {routes}.")
        yield from responder.respond(call) if call.is_streamed else _with_few_pieces(responder.respond(call))
    except (InputError, RowError) as error:
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        yield {"error": {"status": 400, "message": str(error), "code": code}}
    except torch.AcceleratorError as error:
        log.warning("The GPU failed: %s.", first_line(error))
        os._exit(1)  # Every later call would fail too, so the front is to start a new process.
    except Exception as error:
        message = str(error) if isinstance(error, RegraftError) else f"{type(error).__name__}: {first_line(error)}."
        log.warning("A request failed. %s", message)
        yield {"error": {"status": 500, "message": message}}


def _with_few_pieces(events: Events) -> Events:
    """Each would wake the front, which takes a core from the model. Some must go, to learn if the client has gone."""
    due = time.monotonic() + _SECONDS_BETWEEN_PIECES
    with closing(events):
        for event in events:
            if "text" not in event or time.monotonic() >= due:
                yield event
                due = time.monotonic() + _SECONDS_BETWEEN_PIECES


def _free_gpu_memory() -> int | None:
    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else None
