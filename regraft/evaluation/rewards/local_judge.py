"""A judge that regraft runs itself. It gives the likeliest of the possible replies, so all of them can be read."""

from collections.abc import Callable

from regraft.data.messages import Message
from regraft.data.rows import Row
from regraft.inference.eval_model import EvalModel
from regraft.inference.generation import choose_path
from regraft.inference.label_scoring import choose
from regraft.inference.loading import LoadedModel
from regraft.models.metadata import PromptFormat


class LocalJudge:
    def __init__(self, model: EvalModel) -> None:
        self._loaded = LoadedModel(model)
        plainly = PromptFormat(task="chat", chat_template_args={"enable_thinking": False})
        self._encoder = self._loaded.encoder(plainly, 2**62)

    def ask(self, chats: list[list[Message]], replies: list[str], keep: Callable[[int, str], None]) -> None:
        """A question that is longer than the model takes gets no reply."""
        rows = (
            Row({"messages": [*chat, {"role": "assistant", "content": replies[-1]}]}, "The judge") for chat in chats
        )
        prompts = {n: one.question.prompt_ids for n, one in enumerate(map(self._encoder.encode, rows)) if one.question}
        if not prompts:
            return
        codec, numbers, end = self._encoder.codec, list(prompts), self._loaded.stop_ids(self._encoder)[0]
        labels = [[*codec.encode_after(codec.decode(prompts[numbers[0]]), reply), end] for reply in replies]
        path = choose_path(self._loaded.model, list(prompts.values()))
        for batch in choose(path, list(prompts.values()), labels):
            for at, label in batch.items():
                keep(numbers[at], replies[label])
