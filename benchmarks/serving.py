"""`regraft serve` beside `mlflow models serve`, and under load through promotions: the figures of docs/serving.md.

Usage: python benchmarks/serving.py speed [--seconds N] [--servers SERVER...]
       python benchmarks/serving.py soak [--seconds N]

Both start their own MLflow, in a temporary folder, and use only loopback.
"""

import argparse
import asyncio
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
import psutil

import regraft  # noqa: F401  # It switches the libraries' telemetry off.

BASE, NAME, NEW_TOKENS, CLIENTS = "HuggingFaceTB/SmolLM2-135M-Instruct", "bench", 32, 32
SUBJECTS = ["rivers", "bridges", "bread", "chess", "volcanoes", "bees", "trains", "glass", "tides", "maps", "tea"]
OPENINGS = ["Write a paragraph about", "Explain to a child the history of", "Tell me three things about"]
PROMPTS = [f"{opening} {subject}." for subject in SUBJECTS for opening in OPENINGS]
SERVERS = ["mlflow", "regraft", "llama.cpp"]


class Reply(NamedTuple):
    ended: float
    seconds: float
    prompt: str
    text: str | None
    """None for a failure."""
    model: str = ""
    tokens: int = 0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "regraft", *map(str, words)], check=True, capture_output=True)


@contextmanager
def running(port: int, *words: object) -> Iterator[psutil.Popen]:
    with Path("servers.log").open("a") as log:
        process = psutil.Popen([sys.executable, "-m", *map(str, words), "--port", str(port)], stdout=log, stderr=log)
    try:
        while not is_up(port):
            if process.poll() is not None:
                sys.exit(Path("servers.log").read_text())
            time.sleep(0.5)
        yield process
    finally:
        for member in [*process.children(recursive=True), process] if process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def is_up(port: int) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health").is_success
    return False


async def ask(client: httpx.AsyncClient, url: str, prompt: str) -> Reply:
    body, began = {"messages": [{"role": "user", "content": prompt}], "max_tokens": NEW_TOKENS}, time.monotonic()
    try:
        found: Any = (await client.post(url, json=body)).raise_for_status().json()
    except httpx.HTTPError as error:
        print(f"A request failed: {error!r}", file=sys.stderr)
        return Reply(time.monotonic(), time.monotonic() - began, prompt, None)
    found = found[0] if isinstance(found, list) else found
    text, tokens = found["choices"][0]["message"]["content"], found["usage"]["completion_tokens"]
    return Reply(time.monotonic(), time.monotonic() - began, prompt, text.strip(), found["model"], tokens)


async def load(url: str, clients: int, seconds: float, replies: list[Reply]) -> float:
    """Each client asks again as soon as it has its answer. Returns the seconds until the last answer."""
    prompts, began = itertools.cycle(PROMPTS), time.monotonic()

    async def keep_asking() -> None:
        async with httpx.AsyncClient(timeout=900, verify=False) as client:  # It speaks plain HTTP.
            while time.monotonic() < began + seconds:
                replies.append(await ask(client, url, next(prompts)))

    await asyncio.gather(*(keep_asking() for _ in range(clients)))
    return time.monotonic() - began


def save_version(number: int) -> str:
    """In fp32, as a run on a CPU merges it, so that both servers compute alike. Each number gives other files."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(BASE, dtype="float32")
    model.model.norm.weight.data *= 1 + number / 1000
    model.save_pretrained(folder := f"./version-{number}")
    AutoTokenizer.from_pretrained(BASE).save_pretrained(folder)
    return folder


def speed(seconds: float, servers: list[str]) -> None:
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path('mlflow.db').absolute()}"
    command("promote", save_version(0), f"--name={NAME}")
    first: dict[str, str | None] = {}
    print("| Server | Clients | Requests/s | Tokens/s | Median s | 95th percentile s | Failed | Same answer |")
    for server in servers:
        port, champion = free_port(), f"models:/{NAME}@champion"
        theirs = ["mlflow", "models", "serve", "-m", champion, "--env-manager", "local", "--timeout", 900]
        url = f"http://127.0.0.1:{port}/{'invocations' if server == 'mlflow' else 'v1/chat/completions'}"
        with running(port, *(theirs if server == "mlflow" else ["regraft", "serve", NAME, "--engine", server])):
            asyncio.run(load(url, 1, 2, []))
            for clients in (1, CLIENTS):
                took = asyncio.run(load(url, clients, seconds, replies := []))
                median, slow = np.percentile([one.seconds for one in replies], [50, 95])
                same = sum(first.setdefault(one.prompt, one.text) == one.text for one in replies)
                rates = f"{len(replies) / took:.2f} | {sum(one.tokens for one in replies) / took:.0f}"
                checks = f"{sum(one.text is None for one in replies)} | {same} of {len(replies)}"
                print(f"| {server} | {clients} | {rates} | {median:.2f} | {slow:.2f} | {checks} |", flush=True)


def soak(seconds: float) -> None:
    mlflow_port, port = free_port(), free_port()
    stores = ["--backend-store-uri", "sqlite:///mlflow.db", "--artifacts-destination", "files", "--workers", 1]
    os.environ |= {
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{mlflow_port}",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with ExitStack() as mlflow:

        def start_mlflow() -> None:
            mlflow.enter_context(running(mlflow_port, "mlflow", "server", *stores))

        start_mlflow()
        for number in reversed(range(6)):  # Registered ahead, so that uploading does not take the server's cores.
            command("promote", save_version(number), f"--name={NAME}")
        promotions = [lambda n=n: command("promote", f"models:/{NAME}/{n}") for n in (5, 4, 3, 2, 1)]
        events = [*promotions[:3], mlflow.close, start_mlflow, *promotions[3:], lambda: command("rollback", NAME)]
        with running(port, "regraft", "serve", NAME) as server:
            print(json.dumps(asyncio.run(under_load(server, port, seconds, events)), indent=2))
    logged = Path("servers.log").read_text().splitlines()
    print(*(line for line in logged if f"{NAME}/" in line[:40] or line.startswith("Warning")), sep="\n")


async def under_load(server: psutil.Process, port: int, seconds: float, events: list[Any]) -> dict[str, Any]:
    """Memory is read just before each event, and at the end."""
    replies, began, memory, done = list[Reply](), time.monotonic(), [], []
    asking = asyncio.create_task(load(f"http://127.0.0.1:{port}/v1/chat/completions", CLIENTS, seconds, replies))
    for number, event in enumerate([*events, lambda: None], 1):
        await asyncio.sleep(began + seconds * number / (len(events) + 1) - time.monotonic())
        memory.append([round(one.memory_info().rss / 2**20) for one in [server, *server.children(recursive=True)]])
        await asyncio.to_thread(event)
        done.append(round(time.monotonic() - began))
    await asking
    by_model = itertools.groupby(
        sorted((one for one in replies if one.model), key=lambda one: one.ended - one.seconds), lambda one: one.model
    )
    return {
        "requests": len(replies),
        "failed": sum(one.text is None for one in replies),
        "slowest_seconds": round(max(one.seconds for one in replies), 1),
        "events_done_at": str(done[:-1]),
        "serving_from": str(
            [(model, round((one := next(own)).ended - one.seconds - began)) for model, own in by_model]
        ),
        "mib_of_the_front_and_each_model": str(memory),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "soak"])
    parser.add_argument("--seconds", type=float, help="default: 30 for each row of speed, and 600 for soak")
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS[:2])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ |= {"REGRAFT_HOME": f"{scratch}/home", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        if arguments.what == "speed":
            speed(arguments.seconds or 30, arguments.servers)
        else:
            soak(arguments.seconds or 600)


if __name__ == "__main__":
    main()
