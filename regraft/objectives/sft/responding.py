"""A language model behind `regraft serve`. Only children import this."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

from regraft.data.image_places import placed
from regraft.data.messages import Message, read_messages
from regraft.data.rows import Fields, Template
from regraft.data.stats import MOST_LABEL_TOKENS
from regraft.data.tool_calls import CallFormat
from regraft.data.tool_schemas import read_tools
from regraft.errors import InputError
from regraft.forward.image_check import require_own_image_logits
from regraft.images.files import HeldImage, ImageError, encoded, hold
from regraft.images.marks import PLACEHOLDER, SLOT, apart_from_images, count_image_tokens, keys_in
from regraft.images.parts import as_a_data_url, inline_bytes, map_images, text_part
from regraft.images.trial import trial_image
from regraft.inference.loading import LoadedModel
from regraft.inference.prediction import PromptBuilder, fields_of
from regraft.inference.scheduling import Scheduler
from regraft.inference.streaming import Piece, Sampling, StopFinder, until_a_stop
from regraft.models.metadata import PromptFormat
from regraft.serving.responding import (
    ACCEPTED,
    ORIGIN,
    Answer,
    Call,
    Events,
    Hosting,
    Responder,
    TooLongError,
    finished,
)

_USUAL_MAX_TOKENS, _LABELS_AT_ONCE = 1024, 32
_PROBE = "Is this model ready for its first question?"


def responder(loaded: LoadedModel, hosting: Hosting) -> Responder:
    writer = _Writer(loaded, hosting)
    probe = Call(route="completions", inputs=[writer.prompts.example], max_tokens=2)
    if loaded.prompt_format.vision and not hosting.outside_engine:
        require_own_image_logits(loaded.model)
        probe = _asking_about(as_a_data_url(encoded(trial_image(), "PNG")), writer.prompts.example)
    return Responder(("chat/completions", "completions", "classify"), writer.respond, probe)


def _asking_about(url: str, columns: Fields) -> Call:
    parts = [{"type": "image", "url": url}, text_part(json.dumps(columns) if len(columns) > 1 else _PROBE)]
    return Call(route="chat/completions", messages=[{"role": "user", "content": parts}], max_tokens=2)


class _WithImages(list[int]):
    """A prompt that holds its images for as long as an answer to it is being written."""

    def __init__(self, ids: list[int], images: list[HeldImage]) -> None:
        super().__init__(ids)
        self.images = images


def _held(images: list[HeldImage], source: str) -> dict[str, str]:
    try:
        images.append(hold(inline_bytes(source) or b""))
    except ImageError as error:
        raise InputError(f"Image {len(images) + 1} {error}.") from None
    return text_part(images[-1].mark)


class Prompts:
    """Of requests, as training would write them."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded, own = loaded, loaded.prompt_format
        self._of_texts = self._builder(own)
        self._of_chats = self._builder(own.model_copy(update={"prompt": None})) if own.task == "chat" else None
        self._template = (
            Template(own.prompt.replace(PLACEHOLDER, SLOT) if own.vision else own.prompt, "the model's prompt template")
            if own.prompt
            else None
        )
        self.encoder = self._of_texts.encoder
        self.example: Fields = dict.fromkeys(self._of_texts.columns, _PROBE)
        self._encoding = threading.Lock()  # A tokenizer keeps how it is to treat special tokens between calls.

    def of(self, call: Call) -> list[list[int]]:
        texts = read_messages(map_images(call.messages, lambda _: text_part("")))
        if keys_in(repr([texts, call.inputs])):
            raise InputError("The text spells regraft's own mark for an image. Send the image itself.")
        images: list[HeldImage] = []
        call = call.model_copy(update={"messages": map_images(call.messages, partial(_held, images))})
        prompts = self._of(call, bool(images))
        return [_WithImages(one, images) for one in prompts] if images else prompts

    def _of(self, call: Call, has_images: bool) -> list[list[int]]:
        is_more_than_a_text = len(call.messages) > 1 or call.tools or call.template_arguments
        with self._encoding:
            if self._of_chats and (is_more_than_a_text or (has_images and not self._template)):
                return [self._of_chats.prompt_ids(self._as_a_row(call), ORIGIN)]
            if has_images:
                marks, text = apart_from_images(str(call.texts[0]))
                return [self._of_texts.prompt_ids(text, ORIGIN, marks)]
            return [self._of_texts.prompt_ids(given, ORIGIN) for given in call.texts]

    def _as_a_row(self, call: Call) -> Fields:
        messages: list[Message] = [message | {"weight": 0} for message in read_messages(call.messages)]
        if self._template and (last := next((one for one in reversed(messages) if one["role"] == "user"), None)):
            marks, text = apart_from_images(last["content"])
            asked = self._template.render(fields_of(text, self._template.columns, ORIGIN))
            last["content"] = placed([asked], marks)[0] if marks else asked.replace(SLOT, "")
        return {"messages": messages, "tools": call.tools, "chat_template_kwargs": call.template_arguments}

    def _builder(self, prompt_format: PromptFormat) -> PromptBuilder:
        return PromptBuilder(prompt_format, lambda asked: self._loaded.encoder_up_to(asked, 2**62))


class _Writer:
    def __init__(self, loaded: LoadedModel, hosting: Hosting) -> None:
        self.prompts, self._most_tokens = Prompts(loaded), hosting.most_tokens
        encoder, self._has_outside_engine = self.prompts.encoder, bool(hosting.outside_engine)
        self._lead = encoder.answer_lead
        self._call_format = CallFormat.of(encoder.turns) if encoder.turns else None
        self._engine = hosting.outside_engine or Scheduler(
            loaded.model, loaded.stop_ids(encoder), encoder.codec.decode, encoder.codec.encode(_PROBE)
        )

    def respond(self, call: Call) -> Events:
        if call.tools and not self._call_format:
            raise InputError("This model has no chat template with tool calls that regraft can read. Remove 'tools'.")
        prompts = [(prompt, self._sampling(call, prompt)) for prompt in self.prompts.of(call)]
        if self._has_outside_engine and any(count_image_tokens(prompt) for prompt, _ in prompts):
            raise InputError("Only regraft's own engine is given images. Start the server without --engine.")
        yield ACCEPTED
        if call.route == "classify":
            yield from self._classify(prompts)
        else:
            yield from self._write(call, *prompts[0])

    def _classify(self, prompts: list[tuple[list[int], Sampling]]) -> Events:
        answers: list[Answer] = []
        with ThreadPoolExecutor(_LABELS_AT_ONCE) as pool:
            for start in range(0, len(prompts), _LABELS_AT_ONCE):
                yield {"text": ""}  # Only by sending something does either side learn that the client has gone.
                answers += pool.map(lambda one: self._label(*one), prompts[start : start + _LABELS_AT_ONCE])
        yield finished(*answers)

    def _sampling(self, call: Call, prompt: list[int]) -> Sampling:
        room, wants_a_label = self._most_tokens - len(prompt), call.route == "classify"
        if room < (call.max_tokens or 1):
            raise TooLongError(
                f"The prompt has {len(prompt):,} tokens and the answer may have {call.max_tokens or 1:,}, but this "
                f"server takes {self._most_tokens:,} in all. Shorten the prompt, or lower max_tokens."
            )
        allowance = call.max_tokens or min(room, MOST_LABEL_TOKENS if wants_a_label else _USUAL_MAX_TOKENS)
        stated = call.model_dump(include={"temperature", "top_p", "seed"})
        return Sampling(max_new_tokens=allowance, wants_probability=wants_a_label, **stated)

    def _label(self, prompt: list[int], sampling: Sampling) -> Answer:
        pieces = list(self._engine.stream(prompt, sampling))
        answer, confidence = (
            _answer("".join(piece.text for piece in pieces), prompt, pieces[-1]),
            pieces[-1].probability,
        )
        label = answer.text.strip()
        scores = {} if confidence is None else {label: confidence}
        return answer.model_copy(update={"label": label, "confidence": confidence, "scores": scores})

    def _write(self, call: Call, prompt: list[int], sampling: Sampling) -> Events:
        """From a tool call's opening on, the text is held back until it can be read whole."""
        call_format = self._call_format if call.tools else None
        finder, sent, piece = StopFinder([call_format.opening] if call_format else []), "", Piece("", 0)
        lead = self._lead
        with closing(until_a_stop(self._engine.stream(prompt, sampling), call.stop)) as pieces:
            for piece in pieces:
                sent += (text := finder.add(piece.text.removeprefix(lead)))
                lead = "" if piece.text else lead
                yield {"text": text}
        calls = call_format.read(finder.held, read_tools(call.tools)) if call_format and piece.has_ended else []
        calls = calls[:1] if call.takes_one_call else calls
        if not calls:
            sent += finder.held
            yield {"text": finder.held}
        yield finished(_answer(sent, prompt, piece, [_as_openai_has_it(*one) for one in calls]))


def _answer(text: str, prompt: list[int], last: Piece, tool_calls: list[dict[str, Any]] | None = None) -> Answer:
    usage = {"prompt_tokens": len(prompt), "completion_tokens": last.tokens}
    return Answer(text=text, tool_calls=tool_calls or [], cut_short=not last.has_ended, **usage)


def _as_openai_has_it(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
