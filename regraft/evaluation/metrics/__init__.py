"""Every metric, by its name in the config."""

from collections.abc import Callable

import numpy as np

from regraft.config.schema.evaluation import metric_name, names_a_model
from regraft.evaluation.metrics import extraction, labels, questions, text
from regraft.evaluation.metrics.custom import custom_metric
from regraft.evaluation.metrics.preferences import AGAINST_THE_BASE, OF_OWN_ANSWERS
from regraft.evaluation.metrics.ranking import OF_EMBEDDERS
from regraft.evaluation.metrics.text import CorpusMetric, tool_call
from regraft.evaluation.results import Metric, Numbers, Rows, mean_metric, ratio


def find_metric(name: str) -> Metric:
    return _graded(metric_name(name), span=0) if names_a_model(name) else BUILT_IN.get(name) or custom_metric(name)


def is_graded(name: str) -> bool:
    """Whether its scores are added to the outcomes beforehand, by a process that may load a model."""
    return name in ("reward", "win_rate") or names_a_model(name)


def _graded(name: str, span: float) -> Metric:
    return mean_metric(name, lambda row: row.scores[name], span=span)


def _likelihood(unit: str, total: Callable[[Numbers], Numbers]) -> Metric:
    def statistics(rows: Rows) -> Numbers:
        return np.array([(row.loss_sum, getattr(row, unit)) for row in rows])

    return Metric(lambda rows: total(statistics(rows)).tolist(), statistics, total, "loss", higher_is_better=False)


def _perplexity(sums: Numbers) -> Numbers:
    return np.exp(np.minimum(ratio(sums), 700))  # beyond that a float overflows


def _share(compare: Callable[[str, str], float]) -> Metric:
    return mean_metric(compare.__name__, lambda row: compare(row.prediction, row.reference))


def _by_references(compare: Callable[[str, list[str]], float]) -> Metric:
    return mean_metric(compare.__name__, lambda row: compare(row.prediction, row.references or [row.reference]))


def _corpus(name: str) -> Metric:
    corpus = CorpusMetric(name)
    return Metric(corpus.row_scores, corpus.statistics, corpus.total, "answers", span=100)


_EXACT_MATCH = _share(text.exact_match)

BUILT_IN: dict[str, Metric] = {
    "loss": _likelihood("label_tokens", ratio),
    "perplexity": _likelihood("label_tokens", _perplexity),
    "loss_per_byte": _likelihood("label_bytes", ratio),
    "exact_match": _EXACT_MATCH,
    "token_f1": _share(text.token_f1),
    "rouge_l": _share(text.rouge_l),
    "bleu": _corpus("bleu"),
    "chrf": _corpus("chrf"),
    "final_number": _share(text.final_number),
    "json_valid": _share(text.json_valid),
    "json_fields": _share(extraction.json_fields),
    "tool_call": _share(tool_call),
    "vqa_accuracy": _by_references(questions.vqa_accuracy),
    "anls": _by_references(questions.anls),
    "relaxed_accuracy": _by_references(questions.relaxed_accuracy),
    "macro_f1": Metric(_EXACT_MATCH.row_scores, labels.macro_f1_statistics, labels.macro_f1, "answers", span=1),
    "choice_accuracy": mean_metric(
        "choice_accuracy", lambda row: text.exact_match(row.choice, row.reference), needs="choices"
    ),
    "ece": Metric(
        labels.overconfidence, labels.calibration_statistics, labels.calibration_error, "answers", False, span=1
    ),
    "reward": _graded("reward", span=0),
    "win_rate": _graded("win_rate", span=1),
    **OF_OWN_ANSWERS,
    **AGAINST_THE_BASE,
    **OF_EMBEDDERS,
}
