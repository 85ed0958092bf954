"""Which nights are held for a person, and which are not."""

import pytest

from regraft.evaluation.results import EvalFolder, UsualScores, write_outcomes
from regraft.gate.holding import Review, reasons_to_hold
from regraft.redaction import quoting
from regraft.runs.history import review_rows

from exports import relabelled, tickets, tonight
from tiny import outcome

OLD = tickets(300)
BROKEN = {
    "'billing' to 'Unassigned' in 70": relabelled(OLD),
    "'Unassigned' dominates: its share of the rows went from 0% to 70%": relabelled(tickets(300, 1000)),
    "'Unassigned' dominates the new rows: 70% of 60 have it": OLD + relabelled(tickets(60, 1000)),
    "'login' dominates the new rows": OLD + relabelled(tickets(60, 1000), "login", share=1),
    "300 of 300 rows have another answer": [row | {"label": OLD[n - 1]["label"]} for n, row in enumerate(OLD)],
    "labels that had 33% of the rows are gone ('login')": [row for row in OLD if row["label"] != "login"],
    "another project's data": [{"text": f"a film of {n} minutes in all", "label": "abcd"[n % 4]} for n in range(250)],
    "empty answers went from 0% to 50%": relabelled(tickets(300, 1000), "", share=0.5),
    "the typical input went from": [row | {"text": row["text"][-6:]} for row in OLD],
}
ORDINARY = {
    "growth": tickets(900),
    "corrections": relabelled(OLD, "login", share=0.1),
    "a new label": OLD + tickets(100, 1000, ["crypto"]),
    "a burst on one topic": OLD + tickets(100, 1000, ["login"]),
    "other rows": tickets(280, 1000),
    "a few rows that nobody has labelled": OLD + relabelled(tickets(10, 1000), ""),
}


def suspicions(rows, last_night=None):
    found = review_rows(tonight(rows), tonight(OLD).snapshot, last_night and tonight(last_night).snapshot)
    return "; ".join(found.suspicions)


@pytest.mark.parametrize(("words", "rows"), BROKEN.items(), ids=BROKEN)
def test_a_broken_export_is_named(words, rows):
    assert words in suspicions(rows)


@pytest.mark.parametrize("rows", ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_one_is_not(rows):
    assert suspicions(rows) == ""


def test_corrections_that_add_up_under_an_old_champion_are_ordinary():
    rows = relabelled(OLD, "login", share=0.3)
    assert ("another answer" in suspicions(rows), suspicions(rows, relabelled(OLD, "login", share=0.2))) == (True, "")


def test_without_log_text_the_reason_has_places_and_fingerprints():
    with quoting(False):
        reason = suspicions(relabelled(OLD))
    assert ("Unassigned" in reason, "billing" in reason, ".jsonl line 1)" in reason) == (False, False, True)


def collapse(folder, usual, rows, base=(), **review):
    write_outcomes(folder / "champion.jsonl", rows)
    write_outcomes(folder / "base.jsonl", base)
    scores = UsualScores(version=1, champion=usual, base={"loss": 3}, base_revision="r", rows=100)
    return "; ".join(reasons_to_hold(Review(usual=scores, **review), EvalFolder(root=folder), 1, "r"))


def test_a_score_collapses_on_all_rows_or_on_the_new_ones_unless_their_label_is_new(tmp_path):
    def found(wrong, **review):
        rows = [outcome(n, scores={"exact_match": n >= wrong}) for n in range(100)]
        return collapse(tmp_path, {"exact_match": 0.96}, rows, **review)

    first = [f"{n:05}" for n in range(20)]
    assert found(70) == "the champion's exact_match collapsed from 0.96 to 0.3 on 100 held-out rows"
    assert found(14, new_rows=first).endswith("to 0.3 on 20 new rows")
    assert [found(20), found(3, new_rows=first[:3]), found(20, new_rows=first, rows_with_new_labels=first)] == [""] * 3


@pytest.mark.parametrize(
    ("loss", "base", "is_replaced", "has_collapsed"),
    [(2.9, 3, False, True), (0.9, 1, True, True), (2.5, 4.5, True, False), (1, 1.5, False, False)],
    ids=["no better than the base", "another, easier project", "harder rows", "a better template"],
)
def test_a_loss_collapses_when_its_lead_over_the_base_is_gone(tmp_path, loss, base, is_replaced, has_collapsed):
    rows = [[outcome(n, loss_sum=own + n % 2 / 10, scores={"loss": own}) for n in range(30)] for own in (loss, base)]
    assert bool(collapse(tmp_path, {"loss": 1}, *rows, is_replaced=is_replaced)) == has_collapsed


def test_a_label_that_the_champion_saw_twice_is_still_new_to_it():
    before, now = (tonight(OLD + tickets(count, 1000, ["crypto"])) for count in (2, 100))
    excused = review_rows(now, before.snapshot, None).rows_with_new_labels
    assert len(excused) == now.snapshot.held_out[len(OLD) :].sum() > 0


def test_other_rows_with_the_same_two_labels_leave_the_champion_at_chance(tmp_path):
    def found(right):
        rows = [outcome(n, reference="yn"[n % 2], scores={"exact_match": n < right}) for n in range(100)]
        return collapse(tmp_path, {"exact_match": 0.8}, rows, is_replaced=True)

    assert (found(52).endswith("from 0.8 to 0.52 on 100 held-out rows"), found(70)) == (True, "")


def test_six_wrong_of_eleven_new_rows_can_be_chance(tmp_path):
    rows = [outcome(n, scores={"exact_match": n >= 6}) for n in range(100)]
    assert collapse(tmp_path, {"exact_match": 0.88}, rows, new_rows=[row.row_id for row in rows[:11]]) == ""
