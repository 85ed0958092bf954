"""Turns a row into a document, a prompt with its completion, or a chat."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from regraft.data.detection import (
    CHAT_COLUMNS,
    COLUMNS_BY_LAYOUT,
    DOCUMENT_COLUMNS,
    conversation_column,
    is_marks,
    layout_of,
    lists_objects,
    require_supervised,
    unknown_layout,
)
from regraft.data.image_places import as_an_answer, placed, with_images_placed
from regraft.data.messages import Message, is_trained, parsed, read_messages, text_in
from regraft.data.references import REFERENCES, commonest_answer, listed_answers
from regraft.data.rows import (
    MODEL_LABELLED,
    PASSAGE,
    Cells,
    Fields,
    RowError,
    Template,
    as_text,
    holds_text,
    is_bookkeeping,
    look_up,
    plain_name,
    with_plain_names,
)
from regraft.data.tool_schemas import Tool, read_tools
from regraft.images.marks import IMAGES, PLACEHOLDER, SLOT
from regraft.models.metadata import PromptFormat

_SYSTEM = ("system", "system_instruction", "systeminstruction")
_TOOLS = ("tools", "functions", "toolconfig")
_ARGUMENTS = "chat_template_kwargs"
_OF_ANY_CHAT = (*_SYSTEM, *_TOOLS, _ARGUMENTS)
_ANSWER_LISTS = ("answer", "answers", "label", "references")
"""Beside an image, a list in such a column holds several right answers, and is not one answer in JSON."""
LAYOUT_COLUMNS = "|".join(
    [*CHAT_COLUMNS, *COLUMNS_BY_LAYOUT["pair"], *COLUMNS_BY_LAYOUT["alpaca"], *_OF_ANY_CHAT, "text"]
)
"""All that is read of a row without templates."""
_TEACHERS_ANSWER = Template.of_column(MODEL_LABELLED)


@dataclass(frozen=True)
class Document:
    inputs: Any
    """The raw values that the model is given. Rows that agree in them stay on one side of the split."""
    text: str
    after: str = ""
    """The end of the preceding passage of the same file."""
    is_last: bool = True


@dataclass(slots=True)
class Pair:
    inputs: Any
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    inputs: Any
    messages: list[Message]
    tools: list[Tool]
    own_texts: list[str]
    """For each message, what the row itself put into it, without the config's templates and system prompt."""
    template_arguments: dict[str, Any] = field(default_factory=dict)
    """The row's own, over `data.chat_template_args`."""

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in turn or turn["role"] == "tool" for turn in self.messages)


Sample = Document | Pair | Chat


class Layout:
    """Reads rows for one prompt format."""

    def __init__(self, prompt_format: PromptFormat, section: str = "data") -> None:
        self._format, self._section = prompt_format, section
        self._prompt = Template(prompt_format.prompt or "{prompt}", f"{section}.prompt")
        self._image_prompt = Template(
            (prompt_format.prompt or "{prompt}").replace(PLACEHOLDER, SLOT), f"{section}.prompt"
        )
        self._completion = Template(prompt_format.completion or "{completion}", f"{section}.completion", True)
        whole = (prompt_format.completion or "").strip()
        self._only_answer_column = next((name for name in self._completion.columns if whole == f"{{{name}}}"), None)
        self._text = Template(prompt_format.text or "{text}", f"{section}.text")
        self._context = Template(prompt_format.context or "", "distill.context", may_be_fixed=True)
        self._last: tuple[Fields, Sample | None] = {}, None

    def read(self, fields: Fields) -> Sample:
        """The split, the snapshot and the encoder ask for the same row in turn, so the last one is kept."""
        last, sample = self._last
        if sample is None or fields is not last:
            self._last = fields, (sample := self.read_escaped(fields, lambda value: value))
        return sample

    def read_escaped(self, fields: Fields, escape: Callable[[Any], Any]) -> Sample:
        """`escape` is applied to the row's own text, and not to the templates around it."""
        sample = self._sample(fields := escape(fields), escape)
        return _with_context(sample, self._context.render(fields).strip()) if self._format.context else sample

    def _sample(self, fields: Fields, escape: Callable[[Any], Any]) -> Sample:
        if self._format.task == "text":
            return Document(self._text.values(fields), self._text.render(fields), **fields.get(PASSAGE, {}))
        fields = fields if self._format.prompt else with_plain_names(fields)
        layout = "pair" if self._format.prompt else layout_of(fields)
        if not self._format.prompt:
            require_supervised(fields, f"{self._section}.prompt and {self._section}.completion")
        if layout not in ("pair", "alpaca", "chat"):
            raise unknown_layout(fields, self._format.task)
        if self._format.task == "chat":
            return self._chat(fields, layout, escape)
        if layout == "chat" or (layout == "alpaca" and (fields.get("history") or fields.get("system"))):
            raise RowError("this row is a conversation, but the task is 'completion'. Set task: chat")
        return self._pair(fields) if layout == "pair" else _with_images(_alpaca_pair(fields, "\n\n"), fields)

    def references(self, fields: Fields) -> list[str]:
        """All the right answers of a row that lists several. `{answers.0}` stands for its whole list."""
        if not self._format.prompt:
            return list(fields.get(REFERENCES, []))
        if MODEL_LABELLED in fields or not (column := self._only_answer_column):
            return []
        if plain_name(column) in _ANSWER_LISTS:
            return listed_answers(look_up(fields, column, ""))
        with suppress(RowError):  # A flattened table may have a column of that very name.
            return listed_answers(look_up(fields, column.removesuffix(".0"), "")) if column.endswith(".0") else []
        return []

    def cells(self, fields: Fields) -> Cells:
        """A chat is known by its opening and its first answer, which stay as it grows or gets another system prompt."""
        sample = self.read(fields)
        if isinstance(sample, Document):
            return Cells(self._text.texts(fields), None)
        if self._format.prompt:
            asked, answers = self._prompt.texts(fields), self._completion_of(fields).texts(fields)
            if marks := fields.get(IMAGES):  # They go with the first column, so that every row has as many.
                first = next(iter(asked := asked or dict.fromkeys(answers, "")), "prompt")
                asked[first] = marks + asked.get(first, "")
            return Cells(asked or answers, " ".join(answers.values()))
        if isinstance(sample, Pair):
            return Cells({"prompt": "\n".join(sample.inputs)}, sample.completion)
        turns = [message for message in sample.messages if message["role"] != "system"]
        opening = _opening(turns)
        return Cells({"prompt": "\n".join(opening)}, "".join(map(_whole_text, turns[len(opening) :][:1])))

    def unread_columns(self, fields: Fields) -> list[str]:
        """Those with text in a row of a well-known layout. Templates, where there are any, say which columns matter."""
        if self._format.prompt or self._format.task == "text":
            return []
        own_names, fields = list(fields), with_plain_names(fields)
        layout = layout_of(fields) or ""
        chat_column = [name for name in [conversation_column(fields)] if name] or COLUMNS_BY_LAYOUT["pair"]
        read = {*(chat_column if layout == "chat" else COLUMNS_BY_LAYOUT[layout]), *DOCUMENT_COLUMNS - {"text"}}
        if IMAGES in fields:
            read.update(
                [REFERENCES, "question", "texts", *_ANSWER_LISTS], (name for name in fields if is_marks(fields[name]))
            )
        read.update(_OF_ANY_CHAT if self._format.task == "chat" else ())
        if layout == "chat" and (system := _system_text(_first_filled(fields, _SYSTEM))):
            first = _conversation(fields)[:1]  # The chat's own system message takes the place of the column's.
            if first and first[0]["role"] == "system" and first[0]["content"] != system:
                read.difference_update(_SYSTEM)
        unread = (
            own for own, name in zip(own_names, fields, strict=True) if name not in read and holds_text(fields[name])
        )
        return [name for name in unread if not (is_bookkeeping(name) or name == MODEL_LABELLED)]

    def _completion_of(self, fields: Fields) -> Template:
        return _TEACHERS_ANSWER if MODEL_LABELLED in fields else self._completion

    def _pair(self, fields: Fields) -> Pair:
        answers = (completion := self._completion_of(fields)).values(fields)
        if answers and answers.count(None) == len(answers):
            raise RowError(f"'{self._completion.columns[0]}' is null. Give the row an answer, or remove it")
        has_images, column = IMAGES in fields or self._format.vision, self._only_answer_column
        if has_images and column and plain_name(column) in _ANSWER_LISTS:
            answers = [commonest_answer(answers[0])]
        asked = self._prompt.values(fields)
        # Under a fixed prompt, only their images or else their answers tell rows apart.
        inputs = list(map(as_text, asked or ([] if fields.get(IMAGES) else answers)))
        if self._prompt.columns == ["input", "instruction"]:  # as without a template, so that the row is recognised
            inputs = [text for text in reversed(inputs) if text]
        prompt = (self._image_prompt if has_images else self._prompt).filled(asked)
        pair = Pair(inputs, prompt, completion.filled(answers))
        return _with_images(pair, fields) if has_images else pair

    def _chat(self, fields: Fields, layout: str, escape: Callable[[Any], Any]) -> Chat:
        if layout == "chat":
            messages = escape(_conversation(fields))  # again, since JSON held in a string can hide text in escapes
            messages = with_images_placed(messages, fields[IMAGES]) if IMAGES in fields else messages
            inputs, own_texts = _opening(messages), list(map(_whole_text, messages))
        else:
            pair = self._pair(fields) if layout == "pair" else _with_images(_alpaca_pair(fields, ""), fields)
            history = alpaca_history(fields) if layout == "alpaca" else []
            messages, inputs = [*history, *_exchange(pair.prompt, pair.completion)], _opening(history) or pair.inputs
            own_texts = [*map(_whole_text, history), " ".join(pair.inputs), pair.completion]
        # Templates say which columns matter. Only the well-known layouts bring their own system prompt and tools.
        extras = {} if self._format.prompt else fields
        own_system = _system_text(_first_filled(extras, _SYSTEM))
        system = own_system or self._format.system
        has_its_own = any(message["role"] == "system" for message in messages[:1])
        if system and not has_its_own:
            messages, own_texts = [{"role": "system", "content": system}, *messages], [own_system, *own_texts]
        tools = read_tools(_first_filled(extras, _TOOLS))
        return Chat(inputs, messages, escape(tools), own_texts, escape(_template_arguments(extras)))


def _with_context(sample: Sample, context: str) -> Sample:
    """A chat's own system prompt stays first, where rows can share it."""
    if isinstance(sample, Document) or not context:
        return sample
    if isinstance(sample, Pair):
        return Pair(sample.inputs, sample.prompt and f"{context}\n\n{sample.prompt}", sample.completion)
    first, *later = sample.messages
    if first["role"] == "system":
        return replace(sample, messages=[first | {"content": f"{first['content']}\n\n{context}"}, *later])
    messages = [{"role": "system", "content": context}, first, *later]
    return replace(sample, messages=messages, own_texts=["", *sample.own_texts])


def _with_images(pair: Pair, fields: Fields) -> Pair:
    """A template's place for images stays empty in a row that has none."""
    if not (marks := fields.get(IMAGES)):
        return Pair(pair.inputs, pair.prompt.replace(SLOT, ""), pair.completion)
    inputs = [marks, *(text.replace(SLOT, "") for text in pair.inputs)]
    return Pair(inputs, placed([pair.prompt], marks)[0], as_an_answer(pair.completion))


def with_a_usual_layout(fields: Fields) -> Fields:
    """Beside an image, a question with its answer needs no templates. Nor do The Cauldron's `texts`."""
    plain = with_plain_names(fields)
    if lists_objects(texts := plain.get("texts")) and not layout_of(plain):
        exchanges = (_exchange(as_text(one.get("user")), as_text(one.get("assistant"))) for one in texts or ())
        return fields | {"messages": [message for own in exchanges for message in own]}
    column = next((name for name in ("answers", "answer") if name in plain), None)
    if not (column and "question" in plain) or layout_of(plain) not in (None, "text") or "prompt" in plain:
        return fields
    listed = {REFERENCES: answers} if (answers := listed_answers(plain[column])) else {}
    return fields | {"prompt": plain["question"], "completion": commonest_answer(plain[column])} | listed


def _first_filled(fields: Fields, names: tuple[str, ...]) -> Any:
    """Gemini's toolConfig, unlike Bedrock's, lists no tools."""
    values = (fields.get(name) for name in names)
    return next((one for one in values if one and not (isinstance(one, dict) and "functionCallingConfig" in one)), None)


def _system_text(value: Any) -> str:
    """Gemini's is a message, and Anthropic's and Bedrock's a list of parts. Any other value is written as JSON."""
    parts = value.get("parts") if isinstance(value, dict) else value
    return text_in(parts) if lists_objects(parts) and all("text" in part for part in parts or ()) else as_text(value)


def _template_arguments(fields: Fields) -> dict[str, Any]:
    arguments = parsed(fields.get(_ARGUMENTS) or {}, f"'{_ARGUMENTS}'")
    if not isinstance(arguments, dict):
        raise RowError(f"'{_ARGUMENTS}' must be an object, such as {{\"enable_thinking\": false}}")
    return {name: value for name, value in arguments.items() if value is not None}


def _whole_text(message: Message) -> str:
    return " ".join([message["content"], *(as_text(call["function"]) for call in message.get("tool_calls", []))])


def _opening(messages: list[Message]) -> list[str]:
    """All before the first trained answer. Every answer is scored, so chats that begin alike must stay together."""
    first_answer = next((i for i, message in enumerate(messages) if i and is_trained(message)), 0)
    return [message["content"] for message in messages[:first_answer]]


def _conversation(fields: Fields) -> list[Message]:
    if name := conversation_column(fields):
        return read_messages(fields[name])
    context = [{**message, "weight": 0} for message in read_messages(fields["prompt"])]
    return context + read_messages(fields["completion"])


def _alpaca_pair(fields: Fields, ending: str) -> Pair:
    if fields["output"] is None:
        raise RowError("'output' is null. Give the row an answer, or remove it")
    parts = [text for text in (as_text(fields["instruction"]), as_text(fields.get("input"))) if text]
    return Pair(parts, "\n\n".join(parts) + ending if parts else "", as_text(fields["output"]))


def alpaca_history(fields: Fields) -> list[Message]:
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError("'history' must be a list of [instruction, answer] pairs")
    return [message for question, answer in history for message in _exchange(as_text(question), as_text(answer))]


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
