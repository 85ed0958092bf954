"""The gate's statistics and sentences, on outcomes that are made up."""

import math
import runpy

import numpy as np
import pytest
from scipy import stats

from regraft.config.schema.evaluation import GateConfig, Guard
from regraft.evaluation.results import SCORES, Details, EvalFolder, Scores, write_outcomes
from regraft.gate.comparison import pair_rows
from regraft.gate.guards import check_guard
from regraft.gate.policy import compare_with_rival, judge
from regraft.report.charts import gain_chart

from places import ROOT
from tiny import outcome, scored

SIMULATION = runpy.run_path(str(ROOT / "benchmarks" / "gate.py"))
RIGHT_ANSWERS = {"candidate": 70, "base": 90, "champion": 40}


def answered(rights, group=lambda number: number):
    rows = [
        outcome(n, group=str(group(n)), reference="a", prediction="a" if right else "b")
        for n, right in enumerate(rights)
    ]
    return scored(rows, "exact_match")


def contest(wins, losses, ties, group=lambda number: number):
    candidate, champion = [1] * wins + [0] * losses + [1] * ties, [0] * wins + [1] * losses + [1] * ties
    return pair_rows(answered(candidate, group), answered(champion, group), "exact_match")


def verdict(pairs, **settings):
    return compare_with_rival(GateConfig(metric=pairs.asked_metric, **settings), pairs, "version 1")


def within_sampling_error(rate, trials, expected=0.05):
    return rate <= expected + 2 * math.sqrt(expected * (1 - expected) / trials)


@pytest.mark.parametrize("rows", [50, 200, 2000])
def test_equally_good_models_are_promoted_no_more_often_than_the_confidence_allows(rows):
    rate = SIMULATION["promotion_rate"](rows, gain=0, trials=1000)
    assert rate > 0
    assert within_sampling_error(rate, 1000)


@pytest.mark.parametrize(("metric", "trials"), [("loss", 300), ("macro_f1", 60)])
def test_so_are_they_by_a_skewed_loss_and_with_rare_labels(metric, trials):
    assert within_sampling_error(SIMULATION["false_promotion_rate"](metric, rows=50, trials=trials), trials)


def test_a_real_gain_is_found():
    assert SIMULATION["promotion_rate"](2000, gain=0.05, trials=100) == 1


@pytest.mark.parametrize("confidence", [0.8, 0.95, 0.99])
def test_for_right_or_wrong_answers_the_gate_is_the_exact_sign_test(confidence):
    for wins, losses in [(w, lost) for w in range(1, 16) for lost in range(5)] + [(70, 50), (66, 50), (80, 50)]:
        chance = stats.binomtest(wins, wins + losses, alternative="greater").pvalue
        if not 0.85 < chance / (1 - confidence) < 1.15:  # the draws cannot resolve a closer call
            assert verdict(contest(wins, losses, 30), confidence=confidence).passed == (chance < 1 - confidence)


def test_on_many_rows_the_bounds_are_those_of_scipys_paired_bootstrap():
    random = np.random.default_rng(1)
    tokens = random.integers(1, 30, 1500)
    losses = [tokens * random.uniform(0.5, top, 1500) for top in (1.9, 2)]
    rows = [[outcome(n, loss_sum=s[n], label_tokens=tokens[n]) for n in range(1500)] for s in losses]
    found = verdict(pair_rows(*rows, "loss"))

    def gain(ours, theirs, tokens, axis=-1):
        return (theirs.sum(axis) - ours.sum(axis)) / tokens.sum(axis)

    low, high = stats.bootstrap((*losses, tokens), gain, paired=True, confidence_level=0.9, rng=0).confidence_interval
    assert found.gain == pytest.approx(gain(*losses, tokens))
    assert (found.gain_low, found.gain_high) == pytest.approx((low, high), abs=(high - low) / 15)
    assert verdict(pair_rows(rows[0][::-1], rows[1], "loss")) == found


def test_rows_of_one_group_count_once():
    assert verdict(contest(40, 0, 40)).passed
    clustered = verdict(contest(40, 0, 40, group=lambda number: number // 10))
    assert (clustered.passed, clustered.groups, "80 held-out rows in 8 groups" in clustered.reason) == (False, 8, True)


def test_only_the_lower_bound_clears_min_gain():
    pairs = contest(60, 20, 320)
    low = verdict(pairs).gain_low
    assert [verdict(pairs, min_gain=least).passed for least in (low - 1e-9, low, 0.09)] == [True, False, False]
    assert 0.05 < low < 0.09 < verdict(pairs).gain == pytest.approx(0.1)


def test_a_negative_min_gain_takes_an_equal_model_but_not_on_a_few_rows():
    assert [verdict(contest(0, 0, rows), min_gain=-0.02).passed for rows in (20, 200)] == [False, True]
    assert not verdict(contest(0, 0, 2000)).passed
    assert not verdict(contest(4, 0, 0), min_gain=-5).passed


def worded(answers, reference, metric="token_f1"):
    return scored([outcome(n, reference=reference, prediction=text) for n, text in enumerate(answers)], metric)


def test_not_much_worse_allows_for_total_failures_that_no_row_shows():
    right, slip = "one two three four five six", "one two three four five"
    passed = [
        verdict(
            pair_rows(worded([slip] + [right] * n, right), worded([right] * (n + 1), right), "token_f1"), min_gain=-0.02
        ).passed
        for n in (19, 199)
    ]
    assert passed == [False, True]


def test_ties_under_a_users_own_metric_prove_no_more_than_under_exact_match(tmp_path):
    (tmp_path / "mine.py").write_text("def same(prediction, reference):\n    return prediction == reference\n")
    own = f"{tmp_path}/mine.py:same"
    found = verdict(pair_rows(worded("a" * 6, "a", own), worded("a" * 6, "a", own), own), min_gain=-0.01)
    assert (found.passed, found.gain_low) == (False, verdict(contest(0, 0, 6)).gain_low)


def test_fixed_words_in_the_answer_win_nothing():
    wordy = worded([f"this goes to team {team}" for team in "xy" * 100], "this goes to team x")
    pairs = pair_rows(wordy, worded("xxxxy" * 40, "x"), "token_f1")
    assert pairs.gain > 0.05  # although it is right half the time, against four times in five
    assert (verdict(pairs).passed, "word their answers differently" in verdict(pairs).reason) == (False, True)
    assert not check_guard(Guard(metric="token_f1", max_drop=0.1), pairs, "version 1").passed


@pytest.mark.parametrize(
    ("counts", "start"),
    [
        (
            (30, 5, 100),
            "The candidate is better than version 1: by exact_match it got 130 of 135 held-out rows right, "
            "and version 1 got 105 (+18.5 points,",
        ),
        ((5, 30, 100), "The candidate is worse than version 1: "),
        ((20, 20, 2000), "The candidate is not measurably better than version 1: "),
        ((3, 3, 20), "There are too few rows to tell whether"),
        ((3, 0, 0), "There are too few rows to tell whether"),
        ((0, 0, 0), "There are too few rows to tell: none"),
    ],
)
def test_the_reason_is_one_sentence(counts, start):
    reason = verdict(contest(*counts)).reason
    assert (reason.startswith(start), reason.endswith("."), ". " in reason) == (True, True, False), reason


def test_the_rows_that_are_said_to_be_needed_mostly_suffice():
    found = verdict(contest(8, 4, 88))
    assert not found.passed
    assert f"about {found.rows_needed:,} held-out rows are needed" in found.reason
    samples = np.random.default_rng(0).multinomial(found.rows_needed, [0.08, 0.04, 0.88], size=40).tolist()
    assert 0.75 <= np.mean([verdict(contest(*counts)).passed for counts in samples]) < 1


@pytest.mark.parametrize("who", [0, 1])
def test_rows_that_either_model_was_trained_on_are_kept_out_and_counted(who):
    models = [answered([1] * 50), answered([0] * 30 + [1] * 20)]
    models[who][:30] = [row.model_copy(update={"in_training": True}) for row in models[who][:30]]
    found = verdict(pair_rows(*models, "exact_match"))
    assert (found.passed, found.gain, found.rows, found.rows_in_training) == (False, 0, 20, 30)
    assert "without 30 that were trained on" in found.reason


def test_a_trained_earlier_turn_keeps_a_chat_out_of_the_loss_but_not_of_the_answers():
    rows = [row.model_copy(update={"earlier_turn_in_training": True}) for row in answered([1] * 9)]
    assert [pair_rows(rows, rows, metric).in_training for metric in ("loss", "exact_match")] == [9, 0]


@pytest.mark.parametrize("metric", ["loss", "perplexity"])
def test_with_another_tokenizer_loss_is_compared_per_byte(metric):
    def model(loss, tokens, size=8):
        return [
            outcome(n, loss_sum=loss + n / 100, label_tokens=tokens, label_bytes=size, truncated=n < 2)
            for n in range(22)
        ]

    # Smaller tokens are each easier to predict, and so are those of a wordier template.
    for finer in (model(6, tokens=8), model(6, tokens=8, size=40)):
        assert not verdict(pair_rows(finer, model(4, tokens=2), metric, same_vocabulary=False)).passed
    found = verdict(pair_rows(model(4, tokens=2), model(6, tokens=8), metric))
    assert (found.passed, found.metric, found.rows_unlike) == (True, "loss_per_byte", 2)
    assert found.gain == pytest.approx(0.25)


def test_min_gain_keeps_its_meaning_per_byte():
    ours, theirs = ([outcome(n, loss_sum=loss, label_tokens=2, label_bytes=8) for n in range(200)] for loss in (4, 6))
    for same_vocabulary in (True, False):
        pairs = pair_rows(ours, theirs, "loss", same_vocabulary)
        assert [verdict(pairs, min_gain=least).passed for least in (0.9, 1.1)] == [True, False]
        assert [
            check_guard(
                Guard(metric="loss", max_drop=most), pair_rows(theirs, ours, "loss", same_vocabulary), ""
            ).passed
            for most in (0.9, 1.1)
        ] == [False, True]


@pytest.mark.parametrize(
    ("limits", "passed", "finding"),
    [
        ({"floor": 0.88}, True, "is 0.88, not under the floor of 0.88"),
        ({"floor": 0.9, "max_drop": 1}, False, "is 0.88, under the floor of 0.9"),
        ({"ceiling": 0.5}, False, "over the ceiling of 0.5"),
        ({"max_drop": 0.02}, True, "0.02 worse than version 1"),
        ({"max_drop": 0.01}, False, "0.02 worse than version 1 (max_drop is 0.01)"),
    ],
)
def test_a_guard_holds_up_to_its_limit(limits, passed, finding):
    pairs = pair_rows(answered([1] * 88 + [0] * 12), answered([1] * 90 + [0] * 10), "exact_match")
    check = check_guard(Guard(metric="exact_match", **limits), pairs, "version 1")
    assert (check.passed, finding in check.finding) == (passed, True)


def test_a_guard_without_rows_blocks():
    assert not check_guard(Guard(metric="exact_match", floor=0), contest(0, 0, 0), "version 1").passed


def query_row(folder, gate, vocabularies="aaa", **outcomes):
    counts = {"in_training": 0, "too_long": 0, "cut_short": 0}
    details = {role: Details(vocabulary=own, **counts) for role, own in zip(outcomes, vocabularies, strict=False)}
    Scores(metrics={}, rows={}, details=details).save(folder / SCORES)
    for role, rows in outcomes.items():
        write_outcomes(folder / f"{role}.jsonl", rows)
    return judge(gate, EvalFolder(root=folder), {role: f"the {role}" for role in outcomes})


@pytest.mark.parametrize(("against", "passed"), [("champion", True), ("base", False)])
def test_a_guard_is_held_against_the_rival_that_it_names(tmp_path, against, passed):
    models = {role: answered([1] * right + [0] * (100 - right)) for role, right in RIGHT_ANSWERS.items()}
    gate = GateConfig(metric="exact_match", guards=[Guard(metric="exact_match", max_drop=0.1, against=against)])
    found = query_row(tmp_path, gate, **models)
    assert (found.passed, f"worse than the {against}" in found.guards[0].finding) == (passed, True)


@pytest.mark.parametrize(("vocabularies", "metric"), [("aa", "loss"), ("ab", "loss_per_byte")])
def test_equal_counts_of_other_tokens_are_still_compared_per_byte(tmp_path, vocabularies, metric):
    rows = [outcome(number, label_tokens=2, label_bytes=8) for number in range(9)]
    assert query_row(tmp_path, GateConfig(), vocabularies, candidate=rows, champion=rows).metric == metric


def test_a_chat_that_the_length_limit_cuts_at_another_turn_for_each_model_is_kept_out():
    candidate, champion = answered([1] * 30), answered([0] * 10 + [1] * 20)
    champion[:10] = [row.model_copy(update={"turns": 2}) for row in champion[:10]]
    found = verdict(pair_rows(candidate, champion, "exact_match"))
    assert (found.passed, found.gain, found.rows, found.rows_unlike) == (False, 0, 20, 10)


def test_the_chart_is_green_only_if_the_comparison_passes():
    few, enough = (verdict(contest(wins, 0, 0), min_gain=-5) for wins in (4, 5))
    assert few.gain_low > few.min_gain
    assert ["var(--good)" in gain_chart(one) for one in (few, enough)] == [False, True]
