"""BLEU and chrF with sacrebleu's defaults. Rows with one prompt are the references of its answer."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import sacrebleu

from regraft.evaluation.outcomes import Outcome
from regraft.evaluation.statistics import Numbers


class CorpusMetric:
    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def _scorer(self) -> Any:
        return sacrebleu.BLEU() if self._name == "bleu" else sacrebleu.CHRF()

    def row_scores(self, rows: Sequence[Outcome]) -> list[float]:
        scorer = sacrebleu.BLEU(effective_order=True) if self._name == "bleu" else self._scorer
        scores = {prompt: scorer.sentence_score(*_texts(alike)).score for prompt, alike in _by_prompt(rows).items()}
        return [scores[row.prompt] for row in rows]

    def statistics(self, rows: Sequence[Outcome]) -> Numbers:
        """An answer's n-gram counts, shared equally among the rows of its prompt."""
        shares = {}
        for prompt, alike in _by_prompt(rows).items():
            prediction, references = _texts(alike)
            (counts,) = self._scorer._extract_corpus_statistics([prediction], [[text] for text in references])
            shares[prompt] = np.divide(counts, len(alike))
        return np.array([shares[row.prompt] for row in rows])

    def total(self, sums: Numbers) -> Numbers:
        return np.apply_along_axis(self._score, -1, sums)

    def _score(self, counts: Numbers) -> float:
        # sacrebleu rounds BLEU's two lengths down, and a sum of shares can fall just short of a whole number.
        whole = [math.ceil(count) if math.isclose(count, math.ceil(count)) else count for count in counts.tolist()]
        return float(self._scorer._compute_score_from_stats(whole).score)


def _by_prompt(rows: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    alike = defaultdict(list)
    for row in rows:
        alike[row.prompt].append(row)
    return alike


def _texts(alike: list[Outcome]) -> tuple[str, list[str]]:
    return alike[0].prediction.strip(), [row.reference.strip() for row in alike]
