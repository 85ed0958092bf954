"""Few-shot prompts: solved rows, in a row's own format, before its question."""

from collections.abc import Sequence
from dataclasses import replace

from regraft.data.formats import Chat, Pair, Sample

SEPARATOR = "\n\n"


class Shots:
    def __init__(self, solved: Sequence[Sample]) -> None:
        pairs, chats = (
            [one for one in solved if isinstance(one, Pair)],
            [one for one in solved if isinstance(one, Chat)],
        )
        self._text = "".join(one.prompt + one.completion + SEPARATOR for one in pairs)
        self._ends_answers = bool(pairs) and not any(SEPARATOR in one.completion for one in pairs)
        turns = (message for chat in chats for message in chat.messages if message["role"] != "system")
        self._messages = [one | {"weight": 0} if one["role"] == "assistant" else one for one in turns]

    def before_pair(self, pair: Pair) -> Pair:
        return Pair(pair.inputs, self._text + pair.prompt, pair.completion) if self._text and pair.prompt else pair

    def before_chat(self, chat: Chat) -> Chat:
        """They add nothing to the words by which a trained prompt is recognised."""
        if not self._messages:
            return chat
        start = int(any(message["role"] == "system" for message in chat.messages[:1]))
        messages = [*chat.messages[:start], *self._messages, *chat.messages[start:]]
        own_texts = [*chat.own_texts[:start], *[""] * len(self._messages), *chat.own_texts[start:]]
        return replace(chat, messages=messages, own_texts=own_texts)

    def first_answer(self, written: str) -> str:
        """In plain text a model goes on with the pattern, and writes the next question itself."""
        return written.partition(SEPARATOR)[0] if self._ends_answers else written


NO_SHOTS = Shots([])
