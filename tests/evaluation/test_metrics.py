"""Each metric against its reference implementation."""

import csv
import json
import random
import re
from pathlib import Path

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from sklearn import metrics as sklearn

from regraft import InputError, load_config
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.metrics.custom import source_digest
from regraft.evaluation.metrics.labels import closed_set, report_labels
from regraft.evaluation.metrics.text import find_final_number, rouge_l, token_f1, tool_call

from tiny import outcome, scored

WORDS = ["The", "a", "an", "pub", "pub,", "near", "river-side", "serves", "food.", "£20", "it's", "5", "Cheap", "(hot)"]


def sentences(count, seed):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randrange(0 if seed else 1, 25))) for _ in range(count)]


def value(metric, pairs, prompts=None):
    prompts = prompts or range(len(pairs))
    rows = [outcome(n, prediction=p, reference=r, prompt=str(prompts[n])) for n, (p, r) in enumerate(pairs)]
    return find_metric(metric).value(scored(rows, metric))


def corpus_score(name, predictions, references):
    """sacrebleu's public function. It takes a missing reference as None."""
    streams = [[own[k] if k < len(own) else None for own in references] for k in range(max(map(len, references)))]
    return getattr(sacrebleu, f"corpus_{name}")(predictions, streams).score


def test_rouge_l_equals_rouge_score():
    pairs = list(zip(sentences(200, 1), sentences(200, 0), strict=True))
    expected = [RougeScorer(["rougeL"]).score(reference, text)["rougeL"].fmeasure for text, reference in pairs]
    assert [rouge_l(*pair) for pair in pairs] == pytest.approx(expected)
    assert value("rouge_l", pairs) == pytest.approx(sum(expected) / 200)


def test_token_f1_equals_the_squad_metric_of_torchmetrics():
    from torchmetrics.functional.text import squad

    for text, reference in [*zip(sentences(200, 1), sentences(200, 0), strict=True), ("the", "a"), ("", "pub")]:
        target = {"id": "1", "answers": {"answer_start": [0], "text": [reference]}}
        expected = squad({"id": "1", "prediction_text": text}, target)["f1"].item() / 100
        assert token_f1(text, reference) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("metric", [rouge_l, token_f1])
def test_other_scripts_are_scored_too(metric):
    assert [metric("Добрый день", "добрый вечер"), metric("今天下雨", "今天很热"), metric("नमस्ते", "नमस्ते")] == [
        0.5,
        0.5,
        1,
    ]


@pytest.mark.parametrize("metric", ["bleu", "chrf"])
def test_rows_with_one_prompt_are_the_references_of_a_corpus_score(metric):
    predictions, chance = sentences(40, 1), random.Random(0)
    prompts = [*range(40), *chance.choices(range(40), k=160)]
    rows = list(zip(prompts, sentences(200, 0), strict=True))
    references = [[text for prompt, text in rows if prompt == own] for own in range(40)]
    actual = value(metric, [(predictions[prompt], text) for prompt, text in rows], prompts)
    assert 1 < actual == pytest.approx(corpus_score(metric, predictions, references))


def test_bleu_on_the_real_e2e_references_equals_sacrebleu(shared_data):
    with (shared_data / "e2e" / "testset_w_refs.csv").open() as file:
        rows = [(row["mr"], row["ref"]) for row in csv.DictReader(file)][:900]
    references = {mr: [ref.strip() for other, ref in rows if other == mr] for mr, _ in rows}
    predictions = {mr: " ".join(own[0].split()[2:]) for mr, own in references.items()}
    actual = value("bleu", [(predictions[mr], ref) for mr, ref in rows], [mr for mr, _ in rows])
    assert actual == pytest.approx(corpus_score("bleu", list(predictions.values()), list(references.values())))


def test_the_label_metrics_equal_scikit_learn():
    chance, labels = random.Random(0), [f"label {n}" for n in range(12)]
    truth = chance.choices(labels[:10], weights=range(1, 11), k=300)
    guesses = [label if chance.random() < 0.5 else chance.choice([*labels, "no idea"]) for label in truth]
    pairs = [(f" {guess}\n", label) for guess, label in zip(guesses, truth, strict=True)]
    assert value("macro_f1", pairs) == pytest.approx(
        sklearn.f1_score(truth, guesses, labels=labels[:10], average="macro")
    )
    assert value("exact_match", pairs) == pytest.approx(sklearn.accuracy_score(truth, guesses))

    report = report_labels([outcome(0, prediction=guess, reference=label) for guess, label in pairs], labels)
    recall = sklearn.recall_score(truth, guesses, labels=labels[:10], average=None)
    assert report.recall == pytest.approx(dict(zip(labels, recall, strict=False)))
    assert 0 < report.no_label == guesses.count("no idea") / 300
    matrix = sklearn.confusion_matrix(truth, guesses, labels=labels)
    mistakes = {(one, other): matrix[i, j] for i, one in enumerate(labels) for j, other in enumerate(labels) if i != j}
    assert [confusion.rows for confusion in report.confusions] == sorted(mistakes.values(), reverse=True)[:10]
    assert all(mistakes[found.reference, found.prediction] == found.rows for found in report.confusions)


def test_free_text_is_no_closed_set_of_labels():
    with pytest.raises(InputError, match="over 1,000 different answers"):
        closed_set(map(str, range(1001)))


@pytest.mark.parametrize(
    ("prediction", "reference", "is_right"),
    [
        ("3 + 4 = 7\n#### 7", "3 and 4\n#### 7", True),
        ("She pays $1,250.00.", "#### 1250", True),
        ("#### 18\n\nQuestion: 5 more", "#### 18", True),
        ("It is 18, not 5", "#### 18", False),
        ("20-3", "#### -3", False),
        ("a loss of -$3", "#### -3", True),
        ("1,2,3", "3", True),
        ("half, or .5", "0.50", True),
        ("no idea", "#### 0", False),
    ],
)
def test_final_number(prediction, reference, is_right):
    assert value("final_number", [(prediction, reference)]) == is_right


def test_final_number_reads_every_gsm8k_answer_as_its_authors_do(shared_data):
    for line in (shared_data / "gsm8k" / "test.jsonl").read_text().splitlines():
        answer = json.loads(line)["answer"]
        assert find_final_number(answer) == int(answer.rpartition("#### ")[2].replace(",", ""))


def test_json_valid_follows_the_standard_and_not_pythons_additions():
    valid = ['{"a": [1, 2.5e3, null]}', " [] \n", '"text"', "7"]
    invalid = ["", "{'a': 1}", '{"a": 1,}', '{"a": NaN}', '{"a": 1} and more', "```json\n{}\n```", "[" * 100_000]
    assert [value("json_valid", [(text, "")]) for text in valid + invalid] == [1] * 4 + [0] * 7


def hermes(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls)


FLY, LAND = ("fly", {"height": 10, "to": {"x": 1, "y": "n"}}), ("land", {})


@pytest.mark.parametrize(
    ("prediction", "calls", "is_right"),
    [
        ('Sure.\n<tool_call>{"arguments":{"to":{"y":"n","x":1.0},"height":10},"name":"fly"}</tool_call>', [FLY], True),
        (json.dumps({"name": "fly", "parameters": FLY[1]}), [FLY], True),
        (json.dumps({"tool_calls": [{"function": {"name": "fly", "arguments": json.dumps(FLY[1])}}]}), [FLY], True),
        ("[TOOL_CALLS]" + json.dumps([{"name": n, "arguments": a} for n, a in (FLY, LAND)]), [FLY, LAND], True),
        ("[TOOL_CALLS]land[ARGS]{}", [LAND], True),
        ("<function=go>\n<parameter=to>\nRome\n</parameter>\n</function>", [("go", {"to": "Rome"})], True),
        (hermes(LAND, FLY), [FLY, LAND], True),
        (f"<think>{hermes(FLY)}?</think>{hermes(LAND)}", [LAND], True),
        ('I cannot. {"name": "Ann"} is just data.', [], True),
        (hermes(FLY), [FLY, LAND], False),
        (hermes(LAND, LAND), [LAND], False),
        (hermes(("climb", FLY[1])), [FLY], False),
        (hermes(("set", {"on": 1})), [("set", {"on": True})], False),
        (hermes(("set", {"on": "1"})), [("set", {"on": 1})], False),
        (hermes(("set", {"to": [2, 1]})), [("set", {"to": [1, 2]})], False),
        ("I would rather not.", [LAND], False),
        (hermes(LAND), [], False),
        (hermes(FLY)[:30], [], False),
        ('{"name": "fly", "parameters": {"height": ', [], False),
        ('fly[ARGS]{"height":', [], False),
        ('[TOOL_CALLS][{"name": "land", "arguments": {}}, {"name": "fly", "arguments": {"to":', [LAND], False),
        (hermes(("run", {"name": "job", "parameters": {}})), [("run", {"name": "job", "parameters": {}})], True),
        (hermes(LAND) + hermes(FLY)[:30], [LAND], False),
    ],
)
def test_tool_call(prediction, calls, is_right):
    assert tool_call(prediction, hermes(*calls) or "No tool does that.") == is_right


@pytest.mark.parametrize("written", ["mine:distance", "mine.py:distance"])
def test_a_users_function_is_found_beside_the_config_and_read_again_when_it_changes(tmp_path, written):
    file = tmp_path / "project" / "mine.py"
    file.parent.mkdir()
    source = "def distance(prediction, reference, row):\n    return len(prediction) * row['weight']\n"
    file.write_text(source + "distance.higher_is_better = False")
    file.with_name("c.yaml").write_text(f"model: {{base: a/b}}\ndata: {{train: a.csv}}\ngate: {{metric: '{written}'}}")
    path = load_config(file.with_name("c.yaml")).gate.metric
    rows, before = [outcome(0, prediction="abc", row={"weight": 2})], source_digest(path)
    assert (scored(rows, path)[0].scores, find_metric(path).higher_is_better) == ({"mine:distance": 6}, False)
    file.write_text(source.replace("*", "+"))
    assert (find_metric(path).value(scored(rows, path)), source_digest(path) != before) == (5, True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import nowhere", "Cannot import .*No module named 'nowhere'"),
        ("def other(a, b): ...", "has no function 'score'"),
        ("def score(a): ...", r"function\(prediction, reference\)"),
        ("def score(a, b): return 1 / 0", "failed on the answer 'abc' with ZeroDivisionError"),
        ("def score(a, b): return float('nan')", "returned nan"),
        ("def score(a, b): ...", "return a number"),
    ],
)
def test_a_fault_in_a_users_function_is_named(source, message):
    Path("mine.py").write_text(source)
    with pytest.raises(InputError, match=re.compile(message)):
        value(f"{Path('mine.py').resolve()}:score", [("abc", "abc")])
