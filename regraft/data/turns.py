"""Finds each answer of a chat as a model should write it: after the prompt that inference gives, up to its last token.

A template often writes a finished answer differently from how it asks for one. It may open a thinking block in the
prompt, strip the reasoning, move the system message, or leave the end of the turn to the next role's token.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from regraft.data.chat import ANSWER, MARK, QUESTION, RESULT, ChatTemplate, calling
from regraft.data.formats import Chat
from regraft.data.messages import Message, has_content, is_trained, reasoning_of
from regraft.data.rows import RowError
from regraft.errors import InputError

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

OPENING, CLOSING = "<think>", "</think>"
"""Around reasoning that a row has inside an answer."""
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|\[[A-Z_/]+\]|.", re.S)
_THOUGHT = "regraftthought"
Render = Callable[..., str]


class Ending(NamedTuple):
    token: str
    """The one on which generation stops."""
    added: str = ""
    """Up to that token, where the template does not write it with the answer."""
    trailer: str = ""
    """What the template writes after that token, which the model never has to."""


class Turn(NamedTuple):
    place: int
    prompt: str
    answer: str
    """Up to and including `end`."""
    end: str


class Turns:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template, self._eos = template, str(tokenizer.eos_token)
        tokens = tokenizer.added_tokens_decoder.values()
        self._is_special = {token.content: token.special for token in tokens if token.content.strip()}
        reasoned = template.tried([QUESTION, template.with_reasoning(ANSWER, _THOUGHT)])
        plain = _plain_exchange(template)
        before, _, after = reasoned.partition(_THOUGHT)
        self._own_thinking = _apart(plain, before)[1].strip(), after.partition(MARK)[0]
        own_ending = self._written_ending(plain) or self._next_roles_token(ANSWER, QUESTION)
        self.ends_turns = own_ending is not None
        """Otherwise each answer gets the EOS token."""
        self.end_of_turn = own_ending or Ending(self._eos, added=self._eos)
        self.end_of_call = self._find_end_of_call()

    def of(self, chat: Chat, earlier_reasoning: bool = True) -> Iterator[Turn]:
        """Without `earlier_reasoning`, that of earlier turns is left in the field where the row has it."""
        messages = self.template.adapted(chat.messages)
        history = list(map(self.template.with_reasoning, messages)) if earlier_reasoning else messages
        render = partial(self.template.render, tools=chat.tools, arguments=chat.template_arguments)
        for place, message in enumerate(messages):
            if is_trained(message) and has_content(message) and any(map(has_content, messages[:place])):
                prompt = render(history[:place], for_answer=True)
                text = self._answer(partial(_written, render, history[:place], prompt), prompt, message)
                ending = self.end_of_call if "tool_calls" in message else self.end_of_turn
                yield Turn(place, prompt, text.removesuffix(ending.trailer) + ending.added, ending.token)

    @cached_property
    def spaces_answers(self) -> bool:
        """Whether the space before an answer is the template's, as in "Assistant: yes", and is left to the model."""
        return _written(self.template.render, [QUESTION], self.template.tried([QUESTION], for_answer=True), ANSWER)[
            1
        ].startswith(f" {MARK}")

    def _answer(self, written: Callable[[Message], tuple[str, str]], prompt: str, message: Message) -> str:
        """The template's own words, if they follow the prompt and keep the reasoning. Else they are put together."""
        inline, content = split_reasoning(message["content"])
        reasoning, bare = (reasoning_of(message) or inline).strip(), message | {"content": content}
        with_reasoning = self.template.with_reasoning
        for form in [with_reasoning(message)] + [with_reasoning(bare, reasoning)] * (bare != message):
            prefill, text = written(form)
            closings = text.count(CLOSING) + prompt.rstrip().endswith(CLOSING)
            if not prefill and reasoning in text and closings <= max(1, form["content"].count(CLOSING)):
                return text
        prefill, text = written(with_reasoning(bare, ""))
        lead = written(ANSWER)[1].partition(MARK)[0]
        if closing := self._closing_for(prompt):
            return reasoning + (lead if closing.strip() in lead else closing) + text.removeprefix(lead)
        if prefill:
            return text.removeprefix(lead)
        # A template that strips thinking blocks is that of a model that writes them.
        may_think = CLOSING in self.template.source and CLOSING not in text and not prompt.rstrip().endswith(CLOSING)
        return f"{OPENING}\n{reasoning}\n{CLOSING}\n\n{text}" if reasoning and may_think else text

    def _closing_for(self, prompt: str) -> str:
        """What closes the thinking block that the prompt opens. Empty if it opens none."""
        opening, closing = self._own_thinking
        if prompt.rstrip().endswith(OPENING):
            return f"\n{CLOSING}\n\n" if prompt.endswith("\n") else CLOSING
        return closing if opening and prompt.rstrip().endswith(opening) else ""

    def _written_ending(self, plain: str) -> Ending | None:
        """Of several tokens after an answer, the one that never stands inside it, and that ends other turns too."""
        ending = plain.rpartition(MARK)[2]
        after_question = self.template.tried([QUESTION], for_answer=True).rpartition(QUESTION["content"])[2]

        def rank(token: str) -> tuple[bool, bool, bool, int, int]:
            ends_turns = token == self._eos or token in after_question
            is_inside = token in self._own_thinking[1]
            return not self._is_special[token], is_inside, not ends_turns, ending.index(token), -len(token)

        token = min((token for token in self._is_special if token in ending), key=rank, default=None)
        return None if token is None else Ending(token, trailer=ending.partition(token)[2])

    def _next_roles_token(self, answer: Message, following: Message) -> Ending | None:
        ending = self.template.tried([QUESTION, answer]).rpartition(MARK)[2]
        after = self.template.tried([QUESTION, answer, following]).rpartition(MARK)[2].removeprefix(ending)
        token = max((one for one in self._special_tokens() if after.lstrip().startswith(one)), key=len, default=None)
        return None if token is None else Ending(token, added=after.partition(token)[0] + token)

    def _find_end_of_call(self) -> Ending:
        call = calling("f", MARK)
        _, is_shown, ending = self.template.tried([QUESTION, call]).rpartition(MARK)
        if not is_shown or self.end_of_turn.token in ending:
            return self.end_of_turn
        last = max((one for one in self._special_tokens() if one in ending), key=ending.rindex, default=None)
        twice = self.template.tried([QUESTION, call | {"tool_calls": call["tool_calls"] * 2}]).split(MARK)
        if last and not any(last in between for between in twice[1:-1]):
            return Ending(last, trailer=ending.rpartition(last)[2])
        return self._next_roles_token(call, RESULT) or Ending(self.end_of_turn.token, added=self.end_of_turn.token)

    def _special_tokens(self) -> Iterator[str]:
        return (token for token, is_special in self._is_special.items() if is_special)


def split_reasoning(content: str) -> tuple[str, str]:
    """The reasoning that an answer begins with, and the rest. A prompt may have held the opening tag."""
    reasoning, closing, rest = content.lstrip().partition(CLOSING)
    ends_a_line = reasoning.endswith("\n") or rest.startswith("\n")
    is_a_block = closing and (reasoning.startswith(OPENING) or (ends_a_line and OPENING not in reasoning))
    return (reasoning.removeprefix(OPENING), rest.lstrip()) if is_a_block else ("", content)


def _plain_exchange(template: ChatTemplate) -> str:
    try:
        text = template.render([QUESTION, ANSWER])
    except RowError as error:
        raise InputError(f"On a plain question and answer, {error}.") from None
    if MARK not in text:
        raise InputError("The chat template leaves out the assistant's messages. Set data.chat_template.")
    return text


def _written(render: Render, context: Sequence[Message], prompt: str, answer: Message) -> tuple[str, str]:
    """The end of the prompt that a finished chat lacks, and what that chat has from there on."""
    whole = render([*context, answer])
    if whole.startswith(prompt):
        return "", whole[len(prompt) :]
    # Earlier messages may be written differently too, so the two are compared only from the end of the last one.
    marked = [*context[:-1], context[-1] | {"content": context[-1]["content"] + _THOUGHT}]
    asked, answered = render(marked, for_answer=True), render([*marked, answer])
    if _THOUGHT not in asked or _THOUGHT not in answered:
        raise RowError(
            f"the chat template leaves out message {len(context)}, so the answer to it cannot be found. "
            "Adapt the data or data.chat_template"
        )
    return _apart(asked.partition(_THOUGHT)[2], answered.partition(_THOUGHT)[2])


def _apart(first: str, second: str) -> tuple[str, str]:
    """Both texts without their common beginning, which never ends inside a tag."""
    pairs = zip(_TAG_OR_CHARACTER.findall(first), _TAG_OR_CHARACTER.findall(second), strict=False)
    shared = sum(len(one) for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return first[shared:], second[shared:]
