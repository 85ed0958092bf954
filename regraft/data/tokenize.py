"""Turns a row into token ids, and decides which of them are trained: the label mask."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from regraft.data.chat import ChatTemplate
from regraft.data.codec import TextCodec, unescape
from regraft.data.formats import Chat, Document, Layout, Pair, Sample
from regraft.data.lost_text import LostText
from regraft.data.rows import Row, RowError, as_text, normalised_hash, short_hash
from regraft.data.shots import NO_SHOTS, SEPARATOR, Shots
from regraft.data.turns import Turn, Turns
from regraft.images.files import ImageError
from regraft.images.marks import MARK, count_image_tokens, keys_in
from regraft.models.metadata import TOKENIZATION, PromptFormat

if TYPE_CHECKING:
    from regraft.images.processors import ImageProcessor
    from regraft.models.tokenizer import Tokenizer

UNTRAINED = -100
_ANY_LENGTH = 2**31


@dataclass(frozen=True)
class Example:
    """One sequence for the model. Labels are not shifted: each is its own token's id, or UNTRAINED."""

    input_ids: list[int]
    labels: list[int]

    def __len__(self) -> int:
        return len(self.input_ids)

    @cached_property
    def label_count(self) -> int:
        return len(self.labels) - self.labels.count(UNTRAINED)

    def followed_by(self, context: list[int], answer: list[int]) -> Example:
        return Example(self.input_ids + context + answer, self.labels + [UNTRAINED] * len(context) + answer)


EMPTY = Example([], [])


@dataclass(slots=True)
class Question:
    """What to generate from, and the answer to compare with."""

    prompt_ids: list[int]
    answer: str
    answer_tokens: int
    tool_calls: int = 0


@dataclass(slots=True)  # A frozen one takes four times as long to make, for each of a million rows.
class Encoded:
    examples: list[Example] = field(default_factory=list)
    """Usually one; several for a long document, or a chat whose template rewrites earlier turns; none if dropped."""
    question: Question | None = None
    prompt_hashes: list[list[int]] = field(default_factory=list)
    """For each trained answer, those by which the same prompt is recognised in another row."""
    label_bytes: int = 0
    """The size of the trained text in UTF-8. An EOS token counts as one byte."""
    truncated: bool = False
    uses_tools: bool = False
    template_extensions: frozenset[str] = frozenset()
    lost: list[str] = field(default_factory=list)
    """What the row holds that reaches no token."""
    has_special_text: bool = False
    has_no_break_space: bool = False
    dropped_because: str | None = None


class ReadRow(NamedTuple):
    row: Row
    sample: Sample
    has_special_text: bool


class Encoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_format: PromptFormat,
        max_length: int,
        own_tokens: Collection[str] = (),
        tokenization: int = TOKENIZATION,
    ) -> None:
        """With an earlier `tokenization`, the prompts are those that a model of that time was trained on."""
        self.codec = TextCodec(tokenizer, own_tokens)
        self.layout = Layout(prompt_format)
        self.turns: Turns | None = None
        if prompt_format.task == "chat":
            template = ChatTemplate(
                tokenizer, prompt_format.chat_template, prompt_format.chat_template_args, bool(prompt_format.vision)
            )
            self.turns = Turns(template, tokenizer)
            self._lost_text = LostText(self.turns)
        self._format, self.max_length, self._is_current = prompt_format, max_length, tokenization > 1
        self._eos: int = tokenizer.eos_token_id
        self._added_ids: dict[str, int] = tokenizer.get_added_vocab()
        self.images: ImageProcessor | None = None
        """The model's, if it takes any."""
        self.most_positions: int | None = None
        self._shots, self._shot_tokens = NO_SHOTS, 0

    def put_first(self, solved: Sequence[Row]) -> list[int]:
        """From now on they come before each question, beyond `max_length`. Returns the hashes of their prompts."""
        read = list(map(self.read, solved))
        self._shot_tokens = _ANY_LENGTH
        whole = list(map(self.encode_read, read))
        lengths = (
            len(one) - count_image_tokens(one.input_ids) + len(SEPARATOR) for own in whole for one in own.examples[-1:]
        )
        self._shots, self._shot_tokens = Shots([one.sample for one in read]), sum(lengths)
        return [hashes[-1] for one in whole for hashes in one.prompt_hashes]

    def own_answer(self, written: str) -> str:
        """Without whatever follows it in the pattern of the solved rows."""
        return self._shots.first_answer(written)

    @cached_property
    def answer_lead(self) -> str:
        """What a model of images writes before each answer only because its template does. Users are not shown it."""
        return " " if self._format.vision and self.turns and self.turns.spaces_answers else ""

    def limit_for(self, prompt_ids: list[int], limit: int) -> int:
        """The most tokens of a sequence with this prompt. Images and solved rows count only for the model's limit."""
        if not (spare := self._shot_tokens + (count_image_tokens(prompt_ids) if self.images else 0)):
            return limit
        return min(limit + spare, max(limit, self.most_positions or limit + spare))

    def encode(self, row: Row) -> Encoded:
        return self.encode_read(self.read(row))

    def read(self, row: Row) -> ReadRow:
        return self._read_by(self.layout, row)

    def _read_by(self, layout: Layout, row: Row) -> ReadRow:
        try:
            raw = sample = layout.read(row.fields)
            # A chat's parts are joined, and so may spell what none of them does.
            may_spell_one = isinstance(raw, Chat) or self.codec.may_spell_a_token(row.fields.values())
            if may_spell_one and not self._format.allow_special_tokens:
                sample = layout.read_escaped(row.fields, self.codec.escape)
        except RowError as error:
            raise row.error(error) from None
        return ReadRow(row, sample, has_special_text=sample is not raw and sample != raw)

    def start(self, rows: Sequence[ReadRow], thread: Executor) -> Callable[[], list[Encoded]]:
        """While the thread tokenises these rows, the caller can finish earlier ones."""
        samples = [one.sample for one in rows]
        pairs = [(one.prompt, one.completion) for one in samples if isinstance(one, Pair)]
        pairs += [(one.after, one.text) for one in samples if isinstance(one, Document)]
        ahead = self.codec.encode_ahead(pairs, thread)

        def finish() -> list[Encoded]:
            self.codec.known = ahead.result()
            return list(map(self.encode_read, rows))

        return finish

    def encode_read(self, read: ReadRow) -> Encoded:
        row, sample, has_special_text = read
        try:
            encoded = self._encode(sample)
        except RowError as error:
            raise row.error(error) from None
        has_no_break_space = isinstance(sample, Pair) and "\xa0" in sample.prompt + sample.completion
        if has_special_text or has_no_break_space:
            return replace(encoded, has_special_text=has_special_text, has_no_break_space=has_no_break_space)
        return encoded

    def encode_start(self, text: str) -> list[int]:
        return self.codec.encode_start(text) if self._is_current else self.codec.start_ids + self.codec.encode(text)

    def end_of_turn_ids(self, with_tools: bool = True) -> list[int]:
        endings = [self.turns.end_of_turn, *[self.turns.end_of_call] * with_tools] if self.turns else []
        return [self._added_ids[ending.token] for ending in endings if ending.token in self._added_ids]

    def stop_ids(self, declared: list[int], with_tools: bool = True) -> list[int]:
        """The tokens that end an answer in this format, followed by those that the model declares."""
        after_text, with_calls = self.end_of_turn_ids(False), self.end_of_turn_ids(with_tools)
        return list(dict.fromkeys([*after_text, self._eos, *declared, *with_calls]))

    def _encode(self, sample: Sample) -> Encoded:
        if isinstance(sample, Document):
            return self._document(sample)
        return self._pair(sample) if isinstance(sample, Pair) else self._chat(sample)

    def _document(self, document: Document) -> Encoded:
        if not document.text.strip():
            return Encoded(dropped_because="the text is empty")
        if document.after:
            ids = self.codec.encode(document.after)[-1:] + self.codec.encode_after(document.after, document.text)
        else:
            ids = self.encode_start(document.text)
        if document.is_last and ids[-1:] != [self._eos]:
            ids.append(self._eos)
        # Nothing predicts a window's first token, so each window begins with the last token of the one before.
        windows = (ids[start : start + self.max_length] for start in range(0, len(ids) - 1, self.max_length - 1))
        examples = [EMPTY.followed_by(window[:1], window[1:]) for window in windows]
        if not examples:
            return Encoded(dropped_because="the text is empty")
        size = _bytes(document.text) + document.is_last
        return Encoded(examples, prompt_hashes=[_prompt_hashes(map(as_text, document.inputs))], label_bytes=size)

    def _pair(self, pair: Pair) -> Encoded:
        pair = self._shots.before_pair(pair)
        prompt = self._prompt_ids(pair.prompt, keys_in(pair.prompt), self.encode_start)
        if not (pair.prompt and prompt) or not pair.completion.strip():
            return Encoded(dropped_because="the prompt or the completion is empty")
        room = self.limit_for(prompt, self.max_length) - len(prompt)
        if room <= 0:
            return Encoded(dropped_because=f"the prompt alone fills data.max_length ({self.max_length} tokens)")
        answer = self.codec.encode_after(pair.prompt, pair.completion)
        if answer[-1:] != [self._eos]:
            answer.append(self._eos)
        question = Question(prompt, unescape(pair.completion), len(answer))
        return Encoded(
            [EMPTY.followed_by(prompt, answer[:room])],
            question,
            [_prompt_hashes(pair.inputs)],
            label_bytes=_bytes(self.codec.decode(answer[:room]) if len(answer) > room else pair.completion) + 1,
            truncated=len(answer) > room,
        )

    def _chat(self, chat: Chat) -> Encoded:
        assert self.turns
        chat = chat if self._is_current else replace(chat, template_arguments={})
        chat = self._shots.before_chat(chat)
        examples: list[Example] = []
        questions: list[Question] = []
        hashes, truncated = [], False
        for turn in self.turns.of(chat, earlier_reasoning=self._is_current):
            question, answer = self._question_and_answer(turn, chat)
            if truncated := len(question.prompt_ids) + len(answer) > self.limit_for(
                question.prompt_ids, self.max_length
            ):
                break
            _add_turn(examples, question.prompt_ids, answer)
            questions.append(question)
            hashes.append(_prompt_hashes([*map(as_text, chat.tools), *chat.own_texts[: turn.place]]))
        if not questions:
            too_long = f"the first answer ends beyond data.max_length ({self.max_length} tokens)"
            return Encoded(dropped_because=too_long if truncated else "there is no question with an answer to train")
        size = sum(_bytes(question.answer) + 1 for question in questions)
        extensions = self.turns.template.extensions_for(chat.messages) if chat.uses_tools else frozenset()
        lost = self._lost_text.of(chat)
        return Encoded(examples, questions[-1], hashes, size, truncated, chat.uses_tools, extensions, lost)

    def _question_and_answer(self, turn: Turn, chat: Chat) -> tuple[Question, list[int]]:
        answer = self.codec.encode_after(turn.prompt, turn.answer)
        reference, calls = unescape(turn.answer.removesuffix(turn.end)), chat.messages[turn.place].get("tool_calls", [])
        keys = [key for message in chat.messages[: turn.place] for key in keys_in(message["content"])]
        return Question(
            self._prompt_ids(turn.prompt, keys, self.codec.encode), reference, len(answer), len(calls)
        ), answer

    def _prompt_ids(self, text: str, keys: list[int], encode: Callable[[str], list[int]]) -> list[int]:
        """A chat template has written a placeholder for each image, and any other prompt still has its mark."""
        if not keys:
            return encode(text)
        if not (images := self.images):
            raise RowError("it has an image, which this model cannot be given. Remove the image, or use another model")
        try:
            return images.token_ids(MARK.sub(lambda _: images.framed_placeholder, text), keys, encode)
        except ImageError as error:
            raise RowError(f"its image {error}") from None


def _prompt_hashes(texts: Iterable[str]) -> list[int]:
    """Of the row's own words, so that a prompt is recognised under any tokenizer, template or layout.

    Models of regraft 0.1.0 hold only the first, which depends on case and punctuation.
    """
    words = unescape(" ".join(texts))
    return [short_hash(words.split()), normalised_hash(words)]


def _bytes(text: str) -> int:
    return len(unescape(text).encode())


def _add_turn(examples: list[Example], prompt: list[int], answer: list[int]) -> None:
    """Where the template rewrites earlier turns, an answer needs a sequence of its own to see what inference would."""
    extends = examples and prompt[: len(examples[-1])] == examples[-1].input_ids
    so_far = examples.pop() if extends else EMPTY
    examples.append(so_far.followed_by(prompt[len(so_far) :], answer))
