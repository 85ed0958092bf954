"""llama.cpp's and vLLM's servers as engines. They get token ids, so a prompt is the same whichever engine runs."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx

from regraft.errors import InputError, RegraftError
from regraft.inference.streaming import Detokenizer, Engine, Piece, Pieces, Sampling
from regraft.system.spawn import spawn, stop

if TYPE_CHECKING:
    from regraft.inference.loading import LoadedModel

PROGRAMS = {"llama.cpp": "llama-server", "vllm": "vllm"}
_LLAMA_SLOTS, _LLAMA_CONTEXTS = 16, 4
"""The slots share room for so many requests of the greatest length."""
_START_SECONDS, _GRACE_SECONDS = 1800, 20
_VLLM_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def require_program(engine: str) -> None:
    if engine in PROGRAMS and not shutil.which(PROGRAMS[engine]):
        raise InputError(f"--engine {engine} needs {PROGRAMS[engine]} on the PATH. Install it, or leave --engine out.")


class _OutsideEngine:
    def __init__(self, client: httpx.Client, loaded: "LoadedModel") -> None:
        encoder = loaded.encoder_up_to(loaded.prompt_format, 2**62)
        self._client, self._stop_ids, self._decode = client, loaded.stop_ids(encoder), encoder.codec.decode

    def _chunks(self, route: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._client.stream("POST", route, json=body | {"stream": True}) as reply:
            if reply.is_error:
                raise RegraftError(f"The engine refused a request: {reply.read().decode()[:300]}. See its limits.")
            for line in _lines(reply.iter_text()):
                if line.startswith("data: {"):
                    if "error" in (chunk := json.loads(line.removeprefix("data: "))):
                        raise RegraftError(f"The engine failed: {chunk['error']}. Try again.")
                    yield chunk


def _lines(parts: Iterator[str]) -> Iterator[str]:
    """httpx would also end one at a line separator inside an answer."""
    rest = ""
    for part in parts:
        *whole, rest = (rest + part).split("\n")
        yield from whole


class LlamaCpp(_OutsideEngine):
    def __init__(self, client: httpx.Client, loaded: "LoadedModel", room: int) -> None:
        super().__init__(client, loaded)
        self._room, self._changed = room, threading.Condition()

    def stream(self, prompt: list[int], sampling: Sampling) -> Pieces:
        """A request waits until its tokens have room, since a full cache fails all that are under way."""
        needed = len(prompt) + sampling.max_new_tokens
        with self._changed:
            self._changed.wait_for(lambda: self._room >= needed)
            self._room -= needed
        try:
            yield from self._pieces(prompt, sampling)
        finally:
            with self._changed:
                self._room += needed
                self._changed.notify_all()

    def _pieces(self, prompt: list[int], sampling: Sampling) -> Pieces:
        """By its text, since it leaves out the tokens that end inside a character."""
        settings = sampling.model_dump(include={"temperature", "top_p"}) | {"samplers": ["temperature", "top_p"]}
        seed = {} if sampling.seed is None else {"seed": sampling.seed % (2**32 - 1)}
        body = {"prompt": prompt, "n_predict": sampling.max_new_tokens, "return_tokens": True, **settings, **seed}
        for number, chunk in enumerate(self._chunks("/completion", body)):
            tokens, text, count = chunk["tokens"], chunk["content"], chunk["tokens_predicted"]
            if chunk["stop"] or any(token in self._stop_ids for token in tokens):
                yield Piece("", count, has_ended=not chunk["stop"] or chunk["stop_type"] == "eos")
                return
            drops_the_first_space = not number and not self._decode(tokens).startswith(" ")  # as SentencePiece does
            yield Piece(text.removeprefix(" ") if drops_the_first_space else text, count)

    def tokenize(self, text: str) -> list[int]:
        tokens: list[int] = self._client.post("/tokenize", json={"content": text}).raise_for_status().json()["tokens"]
        return tokens


class Vllm(_OutsideEngine):
    def stream(self, prompt: list[int], sampling: Sampling) -> Pieces:
        body = sampling.model_dump(include={"temperature", "top_p", "seed"}) | {
            "prompt": prompt,
            "max_tokens": sampling.max_new_tokens,
            "stop_token_ids": self._stop_ids,
            "return_token_ids": True,
        }
        text, count, has_ended = Detokenizer(self._decode), 0, False
        for choice in (choice for chunk in self._chunks("/v1/completions", body) for choice in chunk["choices"]):
            has_ended = choice.get("finish_reason") == "stop"
            for token in choice.get("token_ids") or ():
                count += 1
                yield Piece("" if token in self._stop_ids else text.add(token), count)
        yield Piece(text.rest(), count, has_ended)


@contextmanager
def llama_cpp(loaded: "LoadedModel", file: Path, most_tokens: int) -> Iterator[LlamaCpp]:
    room = ["--parallel", _LLAMA_SLOTS, "--kv-unified", "--ctx-size", _LLAMA_CONTEXTS * most_tokens, "--cache-ram", 0]
    # It is given no chats, and must not fail on a template that it cannot read.
    plain = ["--special", "--offline", "--no-webui", "--no-slots", "--chat-template", "chatml"]
    with _running(["llama-server", "--model", file, *room, *plain], "LLAMA_API_KEY") as client:
        yield LlamaCpp(client, loaded, _LLAMA_CONTEXTS * most_tokens)


@contextmanager
def vllm(loaded: "LoadedModel", folder: Path, most_tokens: int) -> Iterator[Vllm]:
    command = ["vllm", "serve", folder, "--max-model-len", most_tokens, "--dtype", _VLLM_DTYPES[loaded.dtype]]
    command += ["--generation-config", "vllm", *["--trust-remote-code"] * loaded.eval_model.trust_remote_code]
    with _running(command, "VLLM_API_KEY") as client:
        yield Vllm(client, loaded)


ENGINES: dict[str, Callable[["LoadedModel", Path, int], AbstractContextManager[Engine]]] = {
    "llama.cpp": llama_cpp,
    "vllm": vllm,
}


@contextmanager
def _running(command: list[Any], key_variable: str) -> Iterator[httpx.Client]:
    """On loopback, behind a key of its own. If it ends by itself, so does this process, which is then replaced."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    key, is_wanted = secrets.token_hex(16), threading.Event()
    words = [shutil.which(command[0]) or command[0], *map(str, command[1:]), "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {key_variable: key, "VLLM_NO_USAGE_STATS": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    server, last_lines = spawn(words, env=environment, start_new_session=True, **output), deque[str](maxlen=4)

    def watch() -> None:
        last_lines.extend(map(str.strip, server.stdout or ()))
        if is_wanted.is_set():
            os._exit(1)

    (watching := threading.Thread(target=watch, daemon=True)).start()
    try:
        with _client(port, key) as client:
            if not _comes_up(server, client):
                watching.join(1)
                raise RegraftError(
                    f"{command[0]} did not start: {' '.join(last_lines)}. Check that it runs this model."
                )
            is_wanted.set()
            yield client
    finally:
        is_wanted.clear()
        stop([server], _GRACE_SECONDS)


def _client(port: int, key: str) -> httpx.Client:
    # llama.cpp gives each open connection a thread, so none is kept.
    limits, headers = (
        httpx.Limits(max_connections=None, max_keepalive_connections=0),
        {"Authorization": f"Bearer {key}"},
    )
    return httpx.Client(
        base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=None, limits=limits, trust_env=False
    )


def _comes_up(server: subprocess.Popen[str], client: httpx.Client) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/health", timeout=5).is_success:
                return True
        time.sleep(0.1)
    return False
