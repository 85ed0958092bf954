"""The server's routes, its key, its limits and its metrics."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import prometheus_client as prometheus
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from regraft.errors import RegraftError
from regraft.serving import requests
from regraft.serving.answering import Answering, answering
from regraft.serving.following import Follower
from regraft.serving.images import with_data_urls
from regraft.serving.recording import Recorder
from regraft.serving.replies import END_OF_STREAM, ApiError, Reply, as_an_event
from regraft.serving.shadow import Shadow

KEY_VARIABLE = "REGRAFT_API_KEY"
_QUESTIONS: dict[str, type[requests.Question]] = {
    "/v1/chat/completions": requests.Chat,
    "/v1/completions": requests.Completion,
    "/v1/classify": requests.Classification,
    "/v1/embeddings": requests.Embeddings,
}
_BODY_BYTES, _BODY_BYTES_WITH_IMAGES = 2**20, 20 * 2**20
_CLIENT_HAS_GONE, _MOST_FEEDBACK = 499, 64
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
Parsed = TypeVar("Parsed", bound=requests.Body)


@dataclass(frozen=True)
class Limits:
    body_bytes: int | None
    """None for the usual one, which is larger for a model that takes images."""
    queue: int
    api_key: str | None
    image_hosts: Collection[str] = ()


class Service:
    def __init__(self, follower: Follower, limits: Limits, recorder: Recorder | None, shadow: Shadow | None) -> None:
        self._follower, self._limits, self._recorder, self._shadow = follower, limits, recorder, shadow
        self._in_flight, self._registry = 0, prometheus.CollectorRegistry()
        self._saving_feedback = asyncio.Semaphore(_MOST_FEEDBACK)  # A slow MLflow must not fill the answers' queue.
        own: dict[str, Any] = {"namespace": "regraft", "registry": self._registry}
        self._requests = prometheus.Counter("requests", "Requests that have ended", ["route", "status"], **own)
        self._seconds = prometheus.Histogram(
            "request_seconds", "Up to the last byte", ["route"], buckets=_SECONDS, **own
        )
        self._tokens = prometheus.Counter("tokens", "Of prompts, and of answers", ["kind"], **own)
        for name, (about, read) in {
            "requests_in_flight": ("Being answered, or waiting", lambda: self._in_flight),
            "version": ("In service", lambda: (follower.current and follower.current.servable.version) or 0),
            "switches": ("From one version to another", lambda: follower.switches),
            "problems": ("As /health lists them", lambda: len(self._problems())),
            "traces_dropped": ("While MLflow was away", lambda: recorder.dropped if recorder else 0),
        }.items():
            prometheus.Gauge(name, about, **own).set_function(read)

    def app(self) -> Starlette:
        routes = [Route(path, _Endpoint(partial(self._answer, path)), methods=["POST"]) for path in _QUESTIONS]
        routes += [Route("/v1/feedback", self._feedback, methods=["POST"]), Route("/v1/models", self._models)]
        routes += [Route("/v1/models/{name:path}", self._models)]
        routes += [Route("/health", self._health), Route("/metrics", self._metrics)]
        return Starlette(routes=routes, exception_handlers=dict.fromkeys([ApiError, HTTPException], _as_an_error))

    async def _answer(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        with self._counted(path):
            question = await self._read(request := Request(scope, receive), _QUESTIONS[path])
            with self._queued(len(question.calls())):
                calls = (await self._with_images(question)).calls()
                async with answering(self._follower, calls) as served:
                    reply = Reply(served.id, served.hosted.servable.label, question)
                    if isinstance(question, requests.Writing) and question.stream:
                        chunks = self._chunks(served, reply, bool(question.stream_options.get("include_usage")))
                        return await StreamingResponse(chunks, media_type="text/event-stream")(scope, receive, send)
                    await _unless_disconnected(request, served)
                self._conclude(served, reply)
                return await JSONResponse(reply.whole(served.answers))(scope, receive, send)

    async def _with_images(self, question: requests.Question) -> requests.Question:
        if not isinstance(question, requests.Chat):
            return question
        messages = await with_data_urls(question.messages, self._limits.image_hosts, self._body_bytes())
        return question.model_copy(update={"messages": messages})

    def _body_bytes(self) -> int:
        takes_images = (hosted := self._follower.current) and hosted.servable.takes_images
        return self._limits.body_bytes or (_BODY_BYTES_WITH_IMAGES if takes_images else _BODY_BYTES)

    async def _chunks(self, served: Answering, reply: Reply, with_usage: bool) -> AsyncIterator[str]:
        begun = -1
        try:
            async for index, part in served.events():
                if index > begun:
                    yield reply.first_chunk(begun := index)
                if part:
                    yield reply.text_chunk(index, part) if isinstance(part, str) else reply.last_chunk(index, part)
        except ApiError as error:
            yield as_an_event(error.document)
            return
        self._conclude(served, reply)
        yield (reply.usage_chunk(served.answers) if with_usage else "") + END_OF_STREAM

    def _conclude(self, served: Answering, reply: Reply) -> None:
        for kind in ("prompt", "completion"):
            self._tokens.labels(kind).inc(reply.usage(served.answers)[f"{kind}_tokens"])
        if self._recorder and served.hosted.servable.may_be_traced:
            self._recorder.record(served.exchanges())
        if self._shadow:
            self._shadow.compare_later(served)

    async def _feedback(self, request: Request) -> Response:
        with self._counted("/v1/feedback"):
            feedback = await self._read(request, requests.Feedback)
            if not self._recorder:
                raise ApiError(404, "Only a registered model's answers are traced. Serve it by its name.")
            if self._saving_feedback.locked():
                raise ApiError(503, "Too much feedback is waiting for MLflow. Try again.", "queue_full")
            try:
                async with self._saving_feedback:
                    await asyncio.to_thread(self._recorder.add_feedback, feedback)
            except RegraftError as error:
                raise ApiError(503, f"The feedback was not saved. {error}") from None
            return JSONResponse({"object": "feedback", **feedback.model_dump(exclude_none=True)})

    async def _models(self, request: Request) -> Response:
        self._authorise(request)
        models = [
            {"id": hosted.servable.label, "object": "model", "created": hosted.since, "owned_by": "regraft"}
            for hosted in filter(None, [self._follower.current])
        ]
        if not (name := request.path_params.get("name")):
            return JSONResponse({"object": "list", "data": models})
        if not (models and f"{models[0]['id']}/".startswith(f"{name}/")):
            raise ApiError(404, "That model is not in service here. See /v1/models.", "model_not_found", "model")
        return JSONResponse(models[0])

    async def _health(self, request: Request) -> Response:
        """A load balancer needs no key, but only a client that has it learns more than the status."""
        hosted, problems = self._follower.current, self._problems()
        status = "degraded" if hosted and problems else "ok" if hosted else "failed" if problems else "loading"
        shadow = self._shadow and self._shadow.follower.current
        details = {"model": hosted and hosted.servable.label, "shadow": shadow and shadow.servable.label}
        shown = details | {"problems": problems} if self._has_the_key(request) else {}
        return JSONResponse({"status": status, **shown}, 200 if hosted else 503)

    async def _metrics(self, request: Request) -> Response:
        self._authorise(request)
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    def _problems(self) -> list[str]:
        of_the_shadow = self._shadow.follower.problems.get("version") if self._shadow else None
        others = [of_the_shadow, self._recorder.problem if self._recorder else None]
        return [*self._follower.problems.values(), *filter(None, others)]

    def _has_the_key(self, request: Request) -> bool:
        key, (scheme, _, given) = self._limits.api_key, request.headers.get("authorization", "").partition(" ")
        return not key or (scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode()))

    def _authorise(self, request: Request) -> None:
        if not self._has_the_key(request):
            raise ApiError(
                401, "The API key is missing or wrong. Send it as 'Authorization: Bearer'.", "invalid_api_key"
            )
        # Any page in the user's browser can post to loopback, and feedback becomes training data.
        if not self._limits.api_key and "origin" in request.headers:
            raise ApiError(403, f"A web page may call this server only with a key. Start it with {KEY_VARIABLE} set.")

    async def _read(self, request: Request, shape: type[Parsed]) -> Parsed:
        self._authorise(request)
        body, limit = bytearray(), self._body_bytes()
        too_large = ApiError(413, f"The body is over {limit:,} bytes. Send less, or raise the server's --max-body.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
            return shape.model_validate_json(body)
        except ClientDisconnect:
            raise ApiError(_CLIENT_HAS_GONE, "The client has gone.") from None
        except ValidationError as error:
            raise _explained(error) from None

    @contextmanager
    def _queued(self, answers: int) -> Iterator[None]:
        if answers > self._limits.queue:
            raise ApiError(400, f"This server takes {self._limits.queue} answers at once. Ask for fewer.", param="n")
        if self._in_flight + answers > self._limits.queue:
            raise ApiError(503, "The server's queue is full. Try again, or raise its --max-queue.", "queue_full")
        self._in_flight += answers
        try:
            yield
        finally:
            self._in_flight -= answers

    @contextmanager
    def _counted(self, route: str) -> Iterator[None]:
        began, status = time.monotonic(), 500
        try:
            yield
            status = 200
        except ApiError as error:
            status = error.status
            raise
        finally:
            self._requests.labels(route, status).inc()
            self._seconds.labels(route).observe(time.monotonic() - began)


@dataclass(frozen=True)
class _Endpoint:
    """Starlette would send a function's response only after it has returned, and so let go of the model."""

    handle: Any

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.handle(scope, receive, send)


async def _unless_disconnected(request: Request, served: Answering) -> None:
    gone = asyncio.ensure_future(request.receive())  # After the body, nothing else can arrive.
    try:
        async for _ in served.events():
            if gone.done():
                raise ApiError(_CLIENT_HAS_GONE, "The client has gone.")
    finally:
        gone.cancel()


def _explained(error: ValidationError) -> ApiError:
    first = error.errors()[0]
    param, problem = str(first["loc"][0]) if first["loc"] else None, first["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param or 'The request'}: {problem}.", param=param)


def _as_an_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. POST to {', '.join(_QUESTIONS)} or /v1/feedback.")
    assert isinstance(error, ApiError)
    return JSONResponse(error.document, error.status, {"Retry-After": "1"} if error.status == 503 else None)
