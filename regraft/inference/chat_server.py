"""Asks a model behind an OpenAI-compatible server, and tries again where that costs nothing."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import httpx

from regraft.data.messages import text_in
from regraft.errors import InputError, RegraftError, TransientError, first_line
from regraft.system.silence import still_working

_PAUSES_SECONDS, _LONGEST_PAUSE_SECONDS = (1.0, 4.0, 15.0), 60
_ROUTE = "/chat/completions"
_ABOUT_ONE_REQUEST = (400, 413, 422)
Body = dict[str, Any]


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    options: Body
    """They win over a request's own fields, and None removes one."""
    concurrency: int
    timeout_seconds: float
    role: str
    """For messages, as in "judge"."""
    section: str
    """The one in the config that has these settings."""
    requests_per_minute: float | None = None

    @property
    def key_variable(self) -> str:
        return f"REGRAFT_{self.role.upper()}_KEY"


class Reply(NamedTuple):
    text: str
    cut_short: bool = False


class RefusedRequestError(InputError):
    """The server may take other requests. This one may be too long, or filtered."""


class _Busy(Exception):
    """The server has written no reply, so the request can be repeated."""

    def __init__(self, problem: str, seconds: float = 0) -> None:
        super().__init__(problem)
        self.seconds = seconds


class ChatServer:
    def __init__(self, endpoint: Endpoint, may_quote: bool, are_too_many: Callable[[list[RegraftError]], bool]) -> None:
        """`are_too_many` takes the failures so far. Then nothing else is sent, and the last is raised."""
        self._endpoint, self._may_quote, url = endpoint, may_quote, httpx.URL(endpoint.url)
        self._url = url.copy_with(path=url.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE)
        self._subject = f"The {endpoint.role} at {endpoint.url}"
        self.failures: list[RegraftError] = []
        self._has_failed = partial(are_too_many, self.failures)
        self._turns, self._next_turn = threading.Lock(), 0.0

    def ask(self, bodies: Sequence[Body], keep: Callable[[int, Reply], None]) -> Iterator[int]:
        """`keep` gets a request's number and its reply at once, in any thread. Yields how many are done."""
        key = os.environ.get(self._endpoint.key_variable, "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with (
            httpx.Client(headers=headers, timeout=self._endpoint.timeout_seconds) as client,
            ThreadPoolExecutor(self._endpoint.concurrency) as pool,
        ):
            for done, _ in enumerate(pool.map(partial(self._ask_one, client, keep), range(len(bodies)), bodies), 1):
                still_working()
                if not self._has_failed():
                    yield done
        if self._has_failed():
            raise self.failures[-1]

    def _ask_one(self, client: httpx.Client, keep: Callable[[int, Reply], None], number: int, body: Body) -> None:
        for pause in (*_PAUSES_SECONDS, None):
            try:
                return None if self._has_failed() else keep(number, self._reply(client, body))
            except _Busy as busy:
                if pause is None:
                    return self.failures.append(TransientError(f"{self._subject} {busy}. Check it, and run again."))
                time.sleep(min(max(pause, busy.seconds), _LONGEST_PAUSE_SECONDS))
            except RegraftError as error:
                return self.failures.append(error)
        return None

    def _wait_for_a_turn(self) -> None:
        if rate := self._endpoint.requests_per_minute:
            with self._turns:
                time.sleep(max(0, self._next_turn - time.monotonic()))
                self._next_turn = time.monotonic() + 60 / rate

    def _reply(self, client: httpx.Client, own: Body) -> Reply:
        endpoint = self._endpoint
        body = {"temperature": 0, **own, **endpoint.options, "model": endpoint.model, "messages": own["messages"]}
        self._wait_for_a_turn()
        try:
            response = client.post(self._url, json={name: one for name, one in body.items() if one is not None})
        except httpx.ReadTimeout:  # It may still finish the reply and charge for it, so nothing repeats this by itself.
            raise RegraftError(
                f"{self._subject} gave no reply within {endpoint.timeout_seconds:g} seconds. "
                f"Raise {endpoint.section}.timeout_seconds, or lower its concurrency."
            ) from None
        except httpx.RequestError as error:
            raise _Busy(f"cannot be reached: {first_line(error)}") from None
        if response.status_code in (408, 429) or response.is_server_error:
            wanted = response.headers.get("Retry-After", "")
            raise _Busy(f"answers with status {response.status_code}", float(wanted) if wanted.isdecimal() else 0)
        return self._read(response)

    def _read(self, response: httpx.Response) -> Reply:
        try:
            choice = response.raise_for_status().json()["choices"][0]
            return Reply(text_in(choice["message"].get("content")), choice.get("finish_reason") == "length")
        except (httpx.HTTPStatusError, ValueError, LookupError, TypeError, AttributeError):
            said = f" ({' '.join(response.text.split())[:200]!r})" if self._may_quote else ""
            raise (RefusedRequestError if response.status_code in _ABOUT_ONE_REQUEST else InputError)(
                f"{self._subject} answers with status {response.status_code} and no chat completion{said}. "
                f"Check {self._endpoint.section} and {self._endpoint.key_variable}."
            ) from None
