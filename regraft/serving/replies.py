"""OpenAI's replies: whole, as the chunks of a stream, and as errors."""

import base64
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from regraft.serving.requests import Chat, Embeddings, Question, Writing
from regraft.serving.responding import Answer

Document = dict[str, Any]
END_OF_STREAM = "data: [DONE]\n\n"


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status, self.document = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class Reply:
    id: str
    model: str
    question: Question
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, answers: Sequence[Answer]) -> Document:
        if isinstance(self.question, Writing):
            choices = [self._choice(index, answer) for index, answer in enumerate(answers)]
            return self._head() | {"choices": choices, "usage": self.usage(answers)}
        if isinstance(self.question, Embeddings):
            data = [_embedding(index, answer, self.question.encoding_format) for index, answer in enumerate(answers)]
        else:
            data = [answer.model_dump(include={"label", "confidence", "scores"}) for answer in answers]
        return self._head() | {"object": "list", "data": data, "usage": self.usage(answers)}

    def usage(self, answers: Sequence[Answer]) -> dict[str, int]:
        """A prompt counts once, however many choices it gets."""
        choices = self.question.n if isinstance(self.question, Writing) else 1
        prompt = sum(answer.prompt_tokens for answer in answers[::choices])
        completion = sum(answer.completion_tokens for answer in answers)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def first_chunk(self, index: int) -> str:
        return self._chunk(index, {"role": "assistant", "content": ""})

    def text_chunk(self, index: int, text: str) -> str:
        return self._chunk(index, {"content": text})

    def last_chunk(self, index: int, answer: Answer) -> str:
        calls = [call | {"index": number} for number, call in enumerate(answer.tool_calls)]
        return self._chunk(index, {"tool_calls": calls} if calls else {}, finish_reason(answer))

    def usage_chunk(self, answers: Sequence[Answer]) -> str:
        return as_an_event(self._head(".chunk") | {"choices": [], "usage": self.usage(answers)})

    def _chunk(self, index: int, delta: Document, reason: str | None = None) -> str:
        content = {"delta": delta} if isinstance(self.question, Chat) else {"text": delta.get("content", "")}
        choice = {"index": index, **content, "logprobs": None, "finish_reason": reason}
        return as_an_event(self._head(".chunk") | {"choices": [choice]})

    def _choice(self, index: int, answer: Answer) -> Document:
        content = {"message": as_a_message(answer)} if isinstance(self.question, Chat) else {"text": answer.text}
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason(answer)}

    def _head(self, suffix: str = "") -> Document:
        kind = f"chat.completion{suffix}" if isinstance(self.question, Chat) else "text_completion"
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}


def as_a_message(answer: Answer) -> Document:
    calls = {"content": answer.text or None, "tool_calls": answer.tool_calls} if answer.tool_calls else {}
    return {"role": "assistant", "content": answer.text} | calls


def finish_reason(answer: Answer) -> str:
    return "tool_calls" if answer.tool_calls else "length" if answer.cut_short else "stop"


def as_an_event(document: Document) -> str:
    return f"data: {json.dumps(document)}\n\n"


def _embedding(index: int, answer: Answer, encoding: str) -> Document:
    packed = encoding == "base64" and base64.b64encode(np.array(answer.vector, "<f4").tobytes()).decode()
    return {"object": "embedding", "index": index, "embedding": packed or answer.vector}
