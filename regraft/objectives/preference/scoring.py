"""Scores a language model on preference rows: both answers' log-probabilities, and its own answer."""

from typing import Any

from regraft.data.tokenize import Encoded, Encoder
from regraft.inference.references import Reference
from regraft.objectives.preference.layout import GOOD, PreferenceEncoder
from regraft.objectives.sft.scoring import Scorer


class PreferenceScorer(Scorer):
    """A row's `loss` is that of its good answer."""

    def _make_encoder(self) -> Encoder:
        return self._loaded.encoder(self._eval_job.prompt_format, self._eval_job.max_length, PreferenceEncoder)

    def _references(self, encoded: Encoded, with_answer: bool) -> list[Reference]:
        first, *others = filter(None, encoded.examples)
        prompt = encoded.question.prompt_ids if encoded.question and with_answer else None
        return [Reference(first, prompt), *map(Reference, others)]

    def _of_losses(self, encoded: Encoded, losses: list[float]) -> dict[str, Any]:
        in_order = iter(losses)
        good, bad = (-next(in_order) if example else None for example in encoded.examples)
        return {"loss_sum": 0.0 if good is None else -good, "log_probs": (good, bad)}

    def _label_tokens(self, encoded: Encoded) -> int:
        return encoded.examples[GOOD].label_count
