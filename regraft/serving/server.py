"""`regraft serve`: puts the server's parts together, listens, and drains when it is told to stop."""

import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import uvicorn

from regraft.errors import InputError
from regraft.registry.lookup import registered_name
from regraft.serving.app import KEY_VARIABLE, Limits, Service
from regraft.serving.choosing import Options, as_an_address, looking_up, looking_up_a_shadow
from regraft.serving.engines import require_program
from regraft.serving.following import DRAIN_SECONDS, Follower, Wanted
from regraft.serving.recording import Recorder
from regraft.serving.shadow import Shadow

log = logging.getLogger(__name__)

# Longer than clients and load balancers keep an idle connection, or one would be closed just as they use it.
_KEEP_ALIVE_SECONDS = 75
_MLFLOW_SECONDS = "10"


@dataclass(frozen=True)
class Settings:
    model: str
    host: str
    port: int
    options: Options
    limits: Limits
    needs_no_key: bool
    trace_share: float
    shadow: str | None
    poll_seconds: float


def serve(settings: Settings) -> None:
    """Until SIGTERM or Ctrl-C. It listens while the first version loads, and ends if that fails."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", _MLFLOW_SECONDS)  # A call that hangs would hide a promotion.
    require_program(settings.options.engine)
    with ExitStack() as parts:
        listener = parts.enter_context(_listen(settings))
        follower, service = _assemble(settings, parts)
        timing = {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": DRAIN_SECONDS}
        server = uvicorn.Server(uvicorn.Config(service.app(), log_level="warning", lifespan="off", **timing))  # type: ignore[arg-type]
        failures: list[Exception] = []
        threading.Thread(target=_follow, args=(follower, server, failures), daemon=True).start()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("Listening at http://%s:%d/v1. Ctrl-C stops it.", host, listener.getsockname()[1])
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has drained.
            server.run([listener])
        if failures:
            raise failures[0]


def _assemble(settings: Settings, parts: ExitStack) -> tuple[Follower, Service]:
    address = as_an_address(settings.model)
    look_up, name = looking_up(address, settings.options), registered_name(address)
    look_up()  # A wrong name is refused at once.
    follower, recorder, shadow = Follower(look_up, settings.poll_seconds), None, None
    parts.callback(follower.close)
    of_the_shadow: Callable[[], Wanted | None] | None = None
    if settings.shadow:
        of_the_shadow = looking_up_a_shadow(address, settings.shadow, replace(settings.options, is_a_shadow=True))
    if name:
        parts.callback((recorder := Recorder(name, settings.trace_share)).close)
    if of_the_shadow and recorder:
        follower.shadow = Follower(of_the_shadow, settings.poll_seconds, beside=follower)
        parts.callback(follower.shadow.close)
        shadow = Shadow(follower.shadow, recorder)
    return follower, Service(follower, settings.limits, recorder, shadow)


def _follow(follower: Follower, server: uvicorn.Server, failures: list[Exception]) -> None:
    try:
        follower.look()
        if follower.shadow:
            threading.Thread(target=follower.shadow.follow, daemon=True).start()
        follower.follow()
    except Exception as error:
        failures.append(error)
        follower.close()
        server.should_exit = True


def _listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        family, *_, address = socket.getaddrinfo(host, None)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.limits.api_key or settings.needs_no_key):
            raise InputError(
                f"On {host}, other machines can reach the server. Set {KEY_VARIABLE}, or pass --no-api-key."
            )
        listener = socket.create_server((str(address[0]), port), family=family, backlog=2048)
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does so only for its own sockets.
    return listener
