"""Samples one answer to each evaluation prompt. The draws depend on the prompt alone, so all models get the same."""

from regraft.data.tokenize import Encoder
from regraft.evaluation.metrics.text import split_thinking
from regraft.inference.batching import Draft
from regraft.inference.generation import finish
from regraft.inference.streaming import Sampling
from regraft.objectives.rl.layout import PromptEncoder
from regraft.objectives.sft.scoring import Rows, Scorer, Work


class SamplingScorer(Scorer):
    def _make_encoder(self) -> Encoder:
        return self._loaded.encoder(self._eval_job.prompt_format, self._eval_job.max_length, PromptEncoder)

    def _vocabulary(self) -> str:
        return self._eval_job.prompt_format.task

    def _allowance(self) -> int:
        stated, sampling = self._eval_job.max_new_tokens, self._eval_job.prompt_format.sampling
        assert sampling
        return stated if isinstance(stated, int) else sampling.max_new_tokens

    def _score_new(self, rows: Rows, allowance: int, labels: list[str]) -> Work:
        drafts, done = {self._draft(position, allowance): position for position in rows}, 0
        in_order = sorted(
            drafts, key=lambda draft: draft.prompt
        )  # so that rounding does not depend on the files' order
        for batch in finish(self._choose_path(), in_order, self._stop_ids):
            for draft in batch:
                self._require_finite(draft.surprisal)
                _, prediction = split_thinking(text := self._encoder.codec.decode(draft.ids))
                self._found[drafts[draft]] |= {"prediction": prediction, "cut_short": draft.ending is None}
                self._found[drafts[draft]] |= {"thinking": text.removesuffix(prediction)} if text != prediction else {}
            yield self._progress(done := done + len(batch), len(drafts), "samples")

    def _draft(self, position: int, allowance: int) -> Draft:
        (held, encoded), sampling = self._rows[position], self._eval_job.prompt_format.sampling
        assert sampling
        assert isinstance(self._encoder, PromptEncoder)
        prompt = encoded.examples[0].input_ids
        room = min(allowance, self._encoder.limit_for(prompt, self._encoder.limit) - len(prompt))
        return Draft(prompt, Sampling(max_new_tokens=room, temperature=sampling.temperature, seed=held.inputs))
