"""`serve`: the champion behind OpenAI's API."""

import math
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable

from regraft.cli.common import Command, count_argument, loading_arguments, loading_of, precision_argument
from regraft.errors import InputError


def _number_between(low: float, high: float, example: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= float(text) <= high:
            raise ArgumentTypeError(f"'{text}' is not {example}")
        return float(text)

    return number


def _serve_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="NAME_OR_MODEL", help="a config's name, for its champion; or any model, as for predict")
    add("--host", default="127.0.0.1", help="default: 127.0.0.1. Any other needs a key in REGRAFT_API_KEY")
    add("--port", type=count_argument, default=8000, help="default: 8000")
    add("--no-api-key", action="store_true", help="let anyone who can reach --host use the server")
    add("--engine", choices=["regraft", "llama.cpp", "vllm"], default="regraft", help="default: regraft")
    add("--shadow", metavar="ALIAS", help="also ask this version, such as challenger, and count where it differs")
    share, seconds = _number_between(0, 1, "a share from 0 to 1"), _number_between(0.1, math.inf, "0.1 s or more")
    add("--traces", type=share, default=1.0, metavar="SHARE", help="of requests to record in MLflow (default: 1)")
    add("--poll", type=seconds, default=3.0, metavar="SECONDS", help="between looks at the registry (default: 3)")
    add("--max-tokens", type=count_argument, default=8192, metavar="N", help="of prompt and answer (default: 8192)")
    add("--max-queue", type=count_argument, default=256, metavar="N", help="answers under way (default: 256)")
    add("--max-body", type=count_argument, metavar="BYTES", help="of a request (default: 1 MiB; 20 for an image model)")
    add(
        "--image-host",
        action="append",
        default=[],
        metavar="HOST[:PORT]",
        help="to fetch images from; repeat it for several",
    )
    precision_argument(command, "as for predict")
    loading_arguments(command)


def serve(arguments: Namespace) -> None:
    if 0 in (arguments.max_tokens, arguments.max_queue, arguments.max_body):
        raise InputError("A limit of 0 would refuse every request. Raise --max-tokens, --max-queue and --max-body.")
    if wrong := [
        host for host in arguments.image_host if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?", host)
    ]:
        raise InputError(f"--image-host {wrong[0]!r} is no host. Write it as in cdn.example.com or images.local:9000.")
    from regraft.serving import app, choosing, server

    api_key = os.environ.get(app.KEY_VARIABLE, "").strip() or None
    if api_key and arguments.no_api_key:
        raise InputError(f"{app.KEY_VARIABLE} is set, but --no-api-key asks for none. Remove one of them.")
    settings = server.Settings(
        model=arguments.model,
        host=arguments.host,
        port=arguments.port,
        options=choosing.Options(arguments.engine, arguments.max_tokens, loading_of(arguments)),
        limits=app.Limits(arguments.max_body, arguments.max_queue, api_key, arguments.image_host),
        needs_no_key=arguments.no_api_key,
        trace_share=arguments.traces,
        shadow=arguments.shadow,
        poll_seconds=arguments.poll,
    )
    server.serve(settings)


COMMANDS = [Command("serve", "serve the champion through OpenAI's API, and follow it", _serve_arguments, serve)]
