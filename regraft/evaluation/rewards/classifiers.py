"""A sequence classifier or reward model that regraft did not train, run by plain transformers. For children only."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from regraft.data.codec import TextCodec
from regraft.evaluation.rewards.records import Attempt
from regraft.forward.packing import group_by_length
from regraft.inference.eval_model import EvalModel
from regraft.inference.loading import FORWARD_TOKENS, LoadedModel, within_memory
from regraft.models.base import SCALAR_HEAD
from regraft.models.loading import max_positions

_AS_IT_IS = SCALAR_HEAD.model_copy(update={"new_layer": None, "makes": "a classifier"})
Inputs = dict[str, list[int]]


class ForeignClassifier:
    """With a label it gives that one's probability, and without one its only output."""

    def __init__(self, model: EvalModel, label: str | None) -> None:
        loaded = LoadedModel(model, _AS_IT_IS)
        self._model, self._tokenizer, self._is_a_decoder = loaded.model, loaded.tokenizer, model.writes_text
        self._codec, config = TextCodec(loaded.tokenizer), loaded.model.config
        self._tokenizer.truncation_side = "left"  # The answer is at the end.
        self._label = next((number for number, name in config.id2label.items() if name == label), None)
        self._longest = min(self._tokenizer.model_max_length, max_positions(self._model) or 2**31)
        self._pad: Any = config.get_text_config().pad_token_id
        self._encode = partial(
            self._tokenizer.__call__, truncation=True, max_length=self._longest, split_special_tokens=True
        )

    def __call__(self, attempts: Sequence[Attempt]) -> list[float]:
        found = self._logits(list(map(self._inputs, attempts)))
        if self._label is not None:
            found = [one.sigmoid() if self._is_multi_label else one.softmax(0) for one in found]
        return [float(one[self._label or 0]) for one in found]

    def labels_of(self, rows: Sequence[list[str]]) -> list[list[str]]:
        """For each text or pair."""
        self._tokenizer.truncation_side, names = "right", self._model.config.id2label
        found = self._logits([dict(self._encode(*texts)) for texts in rows])
        chosen = (one > 0 if self._is_multi_label else torch.arange(len(one)) == one.argmax() for one in found)
        return [[str(names[number]) for number in one.nonzero()[:, 0].tolist()] for one in chosen]

    @property
    def _is_multi_label(self) -> bool:
        config = self._model.config
        return bool(config.problem_type == "multi_label_classification" or config.num_labels == 1)

    def _logits(self, inputs: list[Inputs]) -> list[torch.Tensor]:
        found: dict[int, torch.Tensor] = {}
        budget = FORWARD_TOKENS[self._model.device.type] * (self._pad is not None)
        for group in group_by_length([len(one["input_ids"]) for one in inputs], budget):
            found |= zip(group, within_memory(self._run, [inputs[number] for number in group]), strict=True)
        return [found[number] for number in range(len(inputs))]

    def _inputs(self, attempt: Attempt) -> Inputs:
        if self._label is None and self._tokenizer.chat_template:
            messages = self._codec.escape([*attempt.messages, {"role": "assistant", "content": attempt.answer}])
            ids = self._codec.encode(str(self._tokenizer.apply_chat_template(messages, tokenize=False)))
            return {"input_ids": ids[-self._longest :]}
        if self._label is not None:
            return dict(self._encode(attempt.to_classify or " "))
        texts = [attempt.question + attempt.answer] if self._is_a_decoder else [attempt.question, attempt.answer]
        return dict(self._encode(*texts))

    @torch.no_grad()
    def _run(self, inputs: list[Inputs]) -> list[torch.Tensor]:
        width = max(len(one["input_ids"]) for one in inputs)
        inputs = [one | {"attention_mask": [1] * len(one["input_ids"])} for one in inputs]
        padded = {
            name: [one[name] + [self._pad if name == "input_ids" else 0] * (width - len(one[name])) for one in inputs]
            for name in inputs[0]
        }
        logits = self._model(**{name: torch.tensor(rows, device=self._model.device) for name, rows in padded.items()})
        return list(logits.logits.float().cpu())
