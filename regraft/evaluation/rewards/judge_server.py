"""Asks a judge behind an OpenAI-compatible server, and tries again where that costs nothing."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx

from regraft.config.schema.evaluation import JudgeConfig
from regraft.data.messages import Message, text_in
from regraft.errors import InputError, RegraftError, TransientError, first_line

KEY = "REGRAFT_JUDGE_KEY"
_PAUSES_SECONDS, _LONGEST_PAUSE_SECONDS = (1.0, 4.0, 15.0), 60
_ROUTE = "/chat/completions"


class _Busy(Exception):
    """The server has made no verdict, so the request can be repeated."""

    def __init__(self, problem: str, seconds: float = 0) -> None:
        super().__init__(problem)
        self.seconds = seconds


class JudgeServer:
    def __init__(self, settings: JudgeConfig, may_quote: bool) -> None:
        self._settings, self._may_quote, url = settings, may_quote, httpx.URL(settings.url or "")
        self._url = url.copy_with(path=url.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE)
        self._subject = f"The judge at {settings.url}"
        self._asked, self._failures = 0, list[RegraftError]()

    def ask(self, chats: list[list[Message]], _: list[str], keep: Callable[[int, str], None]) -> None:
        """A few failures count as unreadable verdicts. After more, nothing else is sent, and the last is raised."""
        self._asked += len(chats)
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(KEY, "").strip()) else {}
        with (
            httpx.Client(headers=headers, timeout=self._settings.timeout_seconds) as client,
            ThreadPoolExecutor(self._settings.concurrency) as pool,
        ):
            list(pool.map(partial(self._ask_one, client, keep), range(len(chats)), chats))
        if self._has_failed:
            raise self._failures[-1]

    @property
    def _has_failed(self) -> bool:
        return len(self._failures) > self._settings.max_unreadable * self._asked

    def _ask_one(
        self, client: httpx.Client, keep: Callable[[int, str], None], number: int, chat: list[Message]
    ) -> None:
        for pause in (*_PAUSES_SECONDS, None):
            try:
                return None if self._has_failed else keep(number, self._reply(client, chat))
            except _Busy as busy:
                if pause is None:
                    return self._failures.append(TransientError(f"{self._subject} {busy}. Check it, and run again."))
                time.sleep(min(max(pause, busy.seconds), _LONGEST_PAUSE_SECONDS))
            except RegraftError as error:
                return self._failures.append(error)
        return None

    def _reply(self, client: httpx.Client, chat: list[Message]) -> str:
        body = {"temperature": 0, **self._settings.options, "model": self._settings.model, "messages": chat}
        try:
            response = client.post(self._url, json={name: one for name, one in body.items() if one is not None})
        except (
            httpx.ReadTimeout
        ):  # It may still finish the verdict and charge for it, so nothing repeats this by itself.
            raise RegraftError(
                f"{self._subject} gave no verdict within {self._settings.timeout_seconds:g} seconds. "
                "Raise evaluate.judge.timeout_seconds, or lower its concurrency."
            ) from None
        except httpx.RequestError as error:
            raise _Busy(f"cannot be reached: {first_line(error)}") from None
        if response.status_code in (408, 429) or response.is_server_error:
            wanted = response.headers.get("Retry-After", "")
            raise _Busy(f"answers with status {response.status_code}", float(wanted) if wanted.isdecimal() else 0)
        return self._text_of(response)

    def _text_of(self, response: httpx.Response) -> str:
        try:
            choice = response.raise_for_status().json()["choices"][0]
            # What was cut short may end in a verdict that it was only weighing.
            return "" if choice.get("finish_reason") == "length" else text_in(choice["message"].get("content"))
        except (httpx.HTTPStatusError, ValueError, LookupError, TypeError, AttributeError):
            said = f" ({' '.join(response.text.split())[:200]!r})" if self._may_quote else ""
            raise InputError(
                f"{self._subject} answers with status {response.status_code} and no chat completion{said}. "
                f"Check evaluate.judge and {KEY}."
            ) from None
