"""The gate's statistics and sentences, on outcomes that are made up."""

import math
import runpy

import numpy as np
import pytest
from scipy import stats

from regraft.config.schema.evaluation import GateConfig, Guard
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.results import SCORES, Details, EvalFolder, Scores, write_outcomes
from regraft.gate.bounds import Gains
from regraft.gate.comparison import pair_rows
from regraft.gate.guards import check_guard
from regraft.gate.policy import compare_with_rival, judge
from regraft.redaction import quoting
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


def by_probability(chances, rights=None):
    rights = [chance > 0.5 for chance in chances] if rights is None else rights
    rows = zip(answered(rights), chances, strict=True)
    return [row.model_copy(update={"loss_sum": -math.log(chance)}) for row, chance in rows]


def balanced(candidate, champion, metric="exact_match", **settings):
    return verdict(pair_rows(candidate, champion, metric), policy="balanced", **settings)


def test_fixing_a_prompt_that_occurs_thirty_times_does_not_undo_sixty_other_wins():
    assert verdict(contest(90, 0, 940, group=lambda number: max(number, 29))).passed


@pytest.mark.parametrize("policy", ["strict", "balanced"])
@pytest.mark.parametrize("metric", ["exact_match", "loss", "perplexity"])
def test_one_more_win_never_turns_a_pass_into_a_refusal(policy, metric):
    random, passes = np.random.default_rng(0), []
    for _ in range(5):
        groups = np.repeat(np.arange(25), random.choice([1, 1, 1, 2, 12], 25))
        ours, theirs = (random.beta(0.6, 0.5, 25) * 0.98 + 0.01 for _ in range(2))
        min_gain, line = random.choice([-0.05, 0, 0.02]), []
        for group in random.permutation(25)[:14]:
            ours[group] = max(ours[group], random.uniform(0.6, 1))
            candidate, champion = (
                [
                    row.model_copy(update={"group": str(g)})
                    for row, g in zip(by_probability(own[groups]), groups, strict=True)
                ]
                for own in (ours, theirs)
            )
            line.append(verdict(pair_rows(candidate, champion, metric), policy=policy, min_gain=min_gain).passed)
        assert line == sorted(line)
        passes += line
    assert 0 < sum(passes) < len(passes)


def test_the_bound_is_the_quantile_of_a_bootstrap_with_dirichlet_weights():
    random = np.random.default_rng(0)
    parts, sizes = random.normal(-0.5, 1, 12), random.integers(1, 9, 12).astype(float)
    weights = random.dirichlet(np.ones(13), 400_000)
    drawn = weights @ [*parts, -np.abs(parts).max()] / (weights @ [*sizes, sizes.mean()])
    assert Gains(parts, sizes, span=0).interval(0.95).low == pytest.approx(np.quantile(drawn, 0.05), rel=0.01)


def test_macro_f1_keeps_a_few_numbers_for_each_row_and_its_bounds_are_those_of_a_bootstrap():
    random = np.random.default_rng(0)
    truth = random.integers(20, size=2000)
    guesses = [np.where(random.random(2000) < right, truth, random.integers(20, size=2000)) for right in (0.8, 0.7)]
    rows = [[outcome(n, reference=str(truth[n]), prediction=str(own[n])) for n in range(2000)] for own in guesses]
    assert find_metric("macro_f1").statistics(rows[0]).nnz <= 4 * 2000

    def gain(*columns):
        hits = [np.bincount(columns[0], own == columns[0], 20) for own in columns[1:]]
        sizes = [np.bincount(columns[0], minlength=20) + np.bincount(own, minlength=20) for own in columns[1:]]
        return np.mean(2 * hits[0] / sizes[0] - 2 * hits[1] / sizes[1])

    found = verdict(pair_rows(*rows, "macro_f1"))
    settings = {"paired": True, "confidence_level": 0.9, "n_resamples": 1000, "method": "percentile", "rng": 0}
    low, high = stats.bootstrap((truth, *guesses), gain, **settings).confidence_interval
    assert (found.gain_low, found.gain_high) == pytest.approx((low, high), abs=(high - low) / 10)


def test_balanced_takes_a_fresher_model_that_is_no_worse_and_strict_does_not():
    perfect, less_sure = by_probability([0.99] * 40), by_probability([0.98] * 40)
    corrected, before = by_probability([0.7] * 72 + [0.3] * 8), by_probability([0.8] * 70 + [0.3] * 10)
    for candidate, champion in [(less_sure, perfect), (corrected, before)]:
        assert (
            balanced(candidate, champion).passed,
            verdict(pair_rows(candidate, champion, "exact_match")).passed,
        ) == (True, False)
    assert balanced(less_sure, perfect).reason.startswith("The candidate is as good as version 1: ")
    assert [
        balanced(by_probability([chance] * 40), by_probability([0.999] * 40), "loss").passed for chance in (0.998, 0.9)
    ] == [True, False]


def test_balanced_goes_by_probability_unless_the_score_is_measurably_lower():
    champion = by_probability([0.6] * 100)
    surer = {wrong: by_probability([0.4] * wrong + [0.9] * (100 - wrong)) for wrong in (2, 8)}
    assert [balanced(rows, champion).passed for rows in surer.values()] == [True, False]
    assert balanced(surer[8], champion, confidence=0.999).passed
    assert not balanced(by_probability([0.4] * 2 + [0.55] * 98), champion).passed


def test_under_balanced_min_gain_is_the_gain_that_is_wanted_or_the_loss_that_is_allowed():
    ahead, behind = by_probability([0.999] * 95 + [0.001] * 5), by_probability([0.999] * 90 + [0.001] * 10)
    assert [balanced(ahead, behind, min_gain=least).passed for least in (0.04, 0.1)] == [True, False]
    assert [balanced(behind, ahead, min_gain=least).passed for least in (-0.06, -0.01)] == [True, False]


def test_balanced_needs_some_rows_and_a_first_model_must_be_ahead_of_the_base():
    rows, gate = by_probability([0.9] * 30), GateConfig(metric="exact_match", policy="balanced")
    assert not balanced(rows[:4], rows[:4]).passed
    assert not compare_with_rival(gate, pair_rows(rows, rows, "exact_match"), "the base", is_first=True).passed


@pytest.mark.parametrize("settings", [{"min_gain": -0.02}, {"policy": "balanced"}], ids=str)
def test_a_slow_decay_stops_near_the_best_past_champion(tmp_path, settings):
    gate, models = GateConfig(metric="exact_match", **settings), {}
    for right in range(850, 760, -3):
        models[right] = by_probability([0.9] * right + [0.1] * (1000 - right))
    served = 850
    for right in list(models)[1:]:
        rivals = {"base": models[850], "champion": models[served], "best": models[850]}
        served = right if query_row(tmp_path, gate, "aaaa", candidate=models[right], **rivals).passed else served
    assert 830 <= served <= (847 if "min_gain" in settings else 850)


def labelled(references, predictions):
    rows = enumerate(zip(references, predictions, strict=True))
    return scored(
        [outcome(n, reference=truth, prediction=said, cut_short=False) for n, (truth, said) in rows], "exact_match"
    )


@pytest.mark.parametrize("policy", ["strict", "balanced"])
def test_a_first_model_must_beat_the_commonest_answer(tmp_path, policy):
    truth, gate = "a" * 30 + "b" * 10, GateConfig(metric="exact_match", policy=policy)
    constant, better = (
        query_row(tmp_path, gate, candidate=labelled(truth, said), base=labelled(truth, "x" * 40))
        for said in ("a" * 40, "a" * 35 + "b" * 5)
    )
    assert (constant.passed, better.passed) == (False, True)
    assert "always giving the commonest answer, 'a', scores 0.75" in constant.reason


@pytest.mark.parametrize(("limit", "passed"), [(None, True), (0.5, False)])
def test_a_lost_label_is_always_mentioned_and_blocks_if_there_is_a_limit(tmp_path, limit, passed):
    truth = ["rare"] * 4 + ["a"] * 96
    models = {"candidate": labelled(truth, "a" * 100), "champion": labelled(truth, truth[:70] + ["x"] * 30)}
    gate = GateConfig(metric="exact_match", max_recall_drop=limit)
    found = query_row(tmp_path, gate, **models)
    assert (found.passed, "the recall of 'rare' fell from 100% to 0% on 4 rows" in found.reason) == (passed, True)
    with quoting(False):
        assert "rare" not in query_row(tmp_path, gate, **models).model_dump_json()


@pytest.mark.parametrize("rival", ["base", "champion"])
@pytest.mark.parametrize(
    ("answer", "cut_short", "passed"),
    [("", False, False), ("yes yes yes yes", True, False), ("y", True, True), ("no", False, True)],
)
def test_a_lower_loss_does_not_promote_empty_or_endless_answers(tmp_path, rival, answer, cut_short, passed):
    def model(loss, prediction, cut_short):
        return [
            outcome(
                n, loss_sum=loss, reference="yes", prediction=prediction, cut_short=cut_short, scores={"exact_match": 0}
            )
            for n in range(20)
        ]

    found = query_row(
        tmp_path, GateConfig(), **{"candidate": model(1, answer, cut_short), rival: model(2, "no", False)}
    )
    assert (found.passed, "empty or never end" in found.reason) == (passed, not passed)


@pytest.mark.parametrize("metric", ["bleu", "chrf"])
def test_the_bounds_of_a_corpus_metric_are_a_bootstraps_when_answers_differ_in_length(metric):
    random = np.random.default_rng(0)
    references = [[f"w{n}" for n in random.integers(99, size=random.integers(8, 16))] for _ in range(300)]

    def model(kept):
        said = [" ".join(word for word in words if random.random() < kept) for words in references]
        return [outcome(n, reference=" ".join(references[n]), prediction=text) for n, text in enumerate(said)]

    pairs = pair_rows(model(0.85), model(0.8), metric)
    weights, found = random.exponential(size=(1000, 300)), verdict(pairs)
    ours, theirs = (
        pairs.metric.total(weights @ pairs.metric.statistics(rows)) for rows in (pairs.candidate, pairs.rival)
    )
    low, high = np.quantile(ours - theirs, [0.05, 0.95])
    assert (found.gain_low, found.gain_high) == pytest.approx((low, high), abs=(high - low) / 6)


def test_answers_that_were_never_generated_are_not_empty(tmp_path):
    ours, theirs = (
        [outcome(n, loss_sum=loss, reference="yes", cut_short=False, scores={"loss": loss}) for n in range(20)]
        for loss in (1, 2)
    )
    assert query_row(tmp_path, GateConfig(), candidate=ours, base=theirs).passed
