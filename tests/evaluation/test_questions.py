"""Metrics for short answers, rows with several references, and few-shot prompts."""

import random
from pathlib import Path

import pytest
from torchmetrics.functional.text import edit_distance
from transformers import AutoTokenizer

from regraft.errors import InputError
from regraft.evaluation.metrics.questions import anls, relaxed_accuracy, vqa_accuracy
from regraft.evaluation.results import EvalFolder, read_outcomes

from pictures import TEMPLATES, question_rows
from reference import mean_loss, with_adapter
from tiny import parity_rows, write_jsonl


@pytest.mark.parametrize(("agreeing", "score"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_has_the_published_values_for_ten_references(agreeing, score):
    assert vqa_accuracy("Two.", ["2"] * agreeing + ["3"] * (10 - agreeing)) == pytest.approx(score)


@pytest.mark.parametrize(
    ("prediction", "reference", "is_right"),
    [
        (" The Dog!", "a dog", True),
        ("1,000", "1000", True),
        ("1.5", "15", False),
        ("don't know", "dont know", True),
        ("black-and-white", "black and white", True),
        ("10:30", "1030", False),
        ("", "A", False),
        ("a", "A.", True),
        ("yes, it is", "yes", False),
    ],
)
def test_with_one_reference_it_is_an_exact_match_of_the_normalised_words(prediction, reference, is_right):
    assert vqa_accuracy(prediction, [reference]) == is_right


def test_anls_follows_an_independent_edit_distance():
    draw, scores = random.Random(0), set()
    for _ in range(200):
        prediction, *references = ("".join(draw.choices("abA", k=draw.randint(1, 8))) for _ in range(3))
        ratios = [
            float(edit_distance(prediction.lower(), one.lower())) / max(len(prediction), len(one)) for one in references
        ]
        scores.add(score := anls(prediction, references))
        assert score == pytest.approx(1 - min(ratios) if min(ratios) < 0.5 else 0)
    assert {0, 1} < scores


@pytest.mark.parametrize(
    ("prediction", "references", "is_right"),
    [
        ("105", ["100"], True),
        ("105.1", ["100"], False),
        ("-96", ["-100"], True),
        ("500", ["-100"], False),
        ("0.0", ["0"], True),
        ("0.001", ["0"], False),
        ("12%", ["0.12"], True),
        ("1,210.", ["7", "1200"], True),
        ("Yes.", ["yes"], True),
        ("inf", ["1e999"], False),
    ],
)
def test_relaxed_accuracy_allows_a_twentieth_of_the_references_size(prediction, references, is_right):
    assert relaxed_accuracy(prediction, references) == is_right


@pytest.mark.parametrize("completion", ["{answers.0}", "{answers}"])
def test_every_listed_answer_counts(regraft, base, tmp_path, completion):
    said = regraft("predict", base, "why?", "--max-new-tokens=4")["predictions"][0]["prediction"]
    rows = write_jsonl(tmp_path / "test.jsonl", [{"q": "why?", "answers": ["quite another thing", said]}])
    settings = [f"--data.eval={rows}", "--data.prompt={q}", f"--data.completion={completion}", "--task=chat"]
    found = regraft("evaluate", base, *settings, "--evaluate.metrics=anls,exact_match", "--evaluate.max_new_tokens=4")
    assert [found["metrics"]["candidate"][name] for name in ("anls", "exact_match")] == [1, 0]


def test_shots_are_training_rows_before_each_question_and_need_no_new_training(plan, finish, base):
    finish(plain := plan(data__max_length=24))
    before = EvalFolder(root=plain.folder.eval).outcomes("candidate")
    finish(run := plan(evaluate__shots=3, data__max_length=24))
    assert run.id == plain.id
    outcomes, tokenizer = EvalFolder(root=run.folder.eval).outcomes("candidate"), AutoTokenizer.from_pretrained(base)
    (prefix,) = {one.prompt.removesuffix(own.prompt) for one, own in zip(outcomes, before, strict=True)}
    solved = prefix.removesuffix("\n\n").split("\n\n")
    assert len({row["prompt"] + row["completion"] for row in parity_rows(22)}.intersection(solved)) == 3
    assert [one.prompt for one in EvalFolder(root=run.folder.eval).outcomes("base")] == [one.prompt for one in outcomes]
    assert not any(one.in_training or one.truncated for one in outcomes)
    prompt, answer = (
        tokenizer.encode(outcomes[0].prompt),
        [*tokenizer.encode(outcomes[0].reference), tokenizer.eos_token_id],
    )
    loss = mean_loss(with_adapter(base, run.folder.adapter), [(prompt + answer, [-100] * len(prompt) + answer)])
    assert outcomes[0].loss_sum == pytest.approx(loss.item() * len(answer), abs=1e-3)


def test_shots_in_a_chat_are_earlier_turns_with_their_images_and_never_a_tested_row(
    plan_images, finish, regraft, tmp_path
):
    held_out = write_jsonl(tmp_path / "test.jsonl", question_rows(3, 1))
    settings = {"data__eval": held_out, "data__system": "Be brief.", **TEMPLATES}
    finish(run := plan_images(question_rows(5, 1), evaluate__shots=2, **settings))
    outcomes = EvalFolder(root=run.folder.eval).outcomes("candidate")
    for one in outcomes:
        assert [turn.partition(":")[0] for turn in one.prompt.split("<end_of_utterance>\n")] == [
            "<|im_start|>System", *["User", "Assistant"] * 2, "User", "Assistant"
        ]  # fmt: skip
        assert (one.prompt.count("<image:"), one.prompt.count(one.row["image"]), one.in_training) == (3, 1, True)
    with pytest.raises(InputError, match=r"evaluate.shots is 3, but data.train has only 2 rows"):
        plan_images(question_rows(5, 1), evaluate__shots=3, **settings)


def test_an_answer_ends_where_the_next_shot_would_begin():
    from regraft.data.formats import Pair
    from regraft.data.shots import Shots

    assert Shots([Pair([], "Q: a\n", "b")]).first_answer("c\n\nQ: d") == "c"
    assert Shots([Pair([], "Q: a\n", "b\n\nb")]).first_answer("c\n\nc") == "c\n\nc"


def test_evaluate_takes_shots_only_with_training_rows(regraft, config_file, base, plan_classifier):
    found = regraft("evaluate", base, config_file, "--evaluate.shots=2")
    assert read_outcomes(Path(found["eval_dir"], "candidate.jsonl"))[0].prompt.count("even?") == 3
    assert "from data.train" in regraft("evaluate", base, "--data.eval=eval.jsonl", "--evaluate.shots=2", status=2)
    with pytest.raises(InputError, match=r"evaluate.shots needs prompts with answers"):
        plan_classifier(evaluate__shots=2)
