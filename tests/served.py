"""`regraft serve` as a process of its own, and OpenAI's client for it."""

import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai

from servers import free_port, running, wait_until


@contextmanager
def serving(model, *flags, **environment):
    port = free_port()
    url, log, key = f"http://127.0.0.1:{port}", Path(f"serve-{port}.log").absolute(), environment.get("REGRAFT_API_KEY")
    command = [sys.executable, "-m", "regraft", "serve", model, "--port", port, "--poll=0.2", *flags]
    http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=120)

    def health():
        with suppress(httpx.TransportError):
            return http.get("/health").json()
        return {}

    def wait_for(**wanted):
        wait_until(lambda: wanted.items() <= health().items() or process.poll() is not None, seconds=120, pause=0.1)
        assert process.poll() is None, log.read_text()

    with http, running(command, log, lambda: health().get("model"), os.environ | environment) as process:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)

        def ask(text, **settings):
            return client.chat.completions.create(model="any", messages=user(text), **settings)

        yield SimpleNamespace(**locals())


def user(text):
    return [{"role": "user", "content": text}]


def said(reply):
    return reply.choices[0].message.content
