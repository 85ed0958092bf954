"""Scores by field, by the value of a column, and on lm-evaluation-harness's tasks, with their guards."""

import json
import subprocess
import sys
from itertools import islice
from pathlib import Path
from statistics import fmean

import pytest
import yaml

from regraft import InputError
from regraft.config.schema.evaluation import Guard
from regraft.evaluation.metrics.extraction import json_fields, report_fields
from regraft.evaluation.results import EvalFolder, Outcome, SuiteScores
from regraft.gate.comparison import pair_rows
from regraft.gate.guards import check_guard, check_suite
from regraft.tracking.records import stored_runs

from tiny import colour_rows, write_jsonl

ADA = '{"name": "Ada Byron", "tags": ["a", "b"], "home": {"city": "London"}}'


def outcome(number=0, **fields):
    return Outcome(row_id=f"{number:x}", group=f"{number:x}", loss_sum=1, label_tokens=1, label_bytes=1, **fields)


@pytest.mark.parametrize(
    ("prediction", "reference", "score"),
    [
        ('{"home":{"city":"London"},\n"tags":["b","a"], "name":" Ada  Byron"}', ADA, 1),
        (f"```json\n{ADA}\n```", ADA, 1),
        (ADA.replace(', "b"', ""), ADA, 2 / 3),
        (ADA.replace("London", "london"), ADA, 2 / 3),
        (ADA.replace("{", '{"age": 36, ', 1), ADA, 3 / 4),
        (ADA.replace("{", '{"age": null, ', 1), ADA, 1),
        ('{"a": 1.0, "b": "1", "c": true}', '{"a": 1, "b": 1, "c": 1, "d": null}', 2 / 4),
        ('{"items": [{"n": 2, "x": "b"}, {"x": "a"}]}', '{"items": [{"x": "a"}, {"x": "b", "n": 2}]}', 1),
        ('{"tags": ["a", "a"]}', '{"tags": ["a"]}', 0),
        ("{}", "{}", 1),
        *[(broken, '{"a": null}', 0) for broken in ("", "[]", '{"a": null', '{"a": null} or so', '{"a":' * 5000)],
    ],
    ids=lambda value: str(value)[:30],
)
def test_json_fields(prediction, reference, score):
    assert json_fields(prediction, reference) == pytest.approx(score)


def test_each_field_is_scored_on_the_rows_that_have_it():
    pairs = [('{"a": 1, "b": 2, "z": 0}', '{"a": 1}'), ("no", '{"a": 1}'), ('{"b": 2}', '{"a": 1, "b": 2}')]
    rows = [outcome(prediction=prediction, reference=reference) for prediction, reference in pairs]
    assert report_fields(rows) == {"a": 1 / 3, "b": 1 / 2}


@pytest.mark.parametrize(
    ("limits", "passed", "said"),
    [
        ({"max_drop": 0.2}, False, "is 0.5 where language is 'de' (4 rows; the worst of 3 values), 0.5 worse than"),
        ({"floor": 0.4}, False, "is 0 where language is 'fr' (1 rows"),
        ({"floor": 0.4, "min_rows": 2}, True, "is 0.5 where language is 'de' (4 rows; the worst of 2 values), not"),
        ({"floor": 0, "min_rows": 11}, False, "has no value of language with 11 rows"),
    ],
)
def test_a_guard_goes_by_the_worst_value_although_the_mean_has_risen(limits, passed, said):
    def rows(scores):
        cells = zip(["en"] * 10 + ["de"] * 4 + ["fr"], scores, strict=True)
        return [outcome(n, slices={"language": one}, scores={"exact_match": x}) for n, (one, x) in enumerate(cells)]

    pairs = pair_rows(rows([1] * 12 + [0] * 3), rows([0] * 10 + [1] * 4 + [0]), "exact_match")
    check = check_guard(Guard(metric="exact_match", worst_of="language", **limits), pairs, "version 1")
    assert (check.passed, said in check.finding) == (passed, True), check.finding


def test_a_run_reports_fields_and_slices_and_keeps_their_names_from_mlflow(retrain, colours):
    spellings = ["Zurich", " zurich", "<b>Oslo</b>", None]
    rows = [row | {"Office": spellings[n % 4], "label": {"hue": row["label"]}} for n, row in enumerate(colour_rows(24))]
    settings = dict.fromkeys(["data.train", "data.eval"], str(write_jsonl(Path("rows.jsonl"), rows)))
    settings |= {
        "data.train": str(write_jsonl(Path("more.jsonl"), [one | {"text": one["text"] + "!"} for one in rows]))
    }
    guard = {"metric": "json_fields", "worst_of": "office", "floor": 2}
    result = retrain(colours(**{"gate.guards": [guard], "evaluate.log_text": False}) | settings)
    details, outcomes = result["details"]["candidate"], EvalFolder(root=Path(result["run_dir"], "eval"))
    in_zurich = [one for one in outcomes.outcomes("candidate") if "urich" in (one.row["Office"] or "")]
    slices = details["slices"]["office"]
    assert {value: one["rows"] for value, one in slices.items()} == {"zurich": 12, "<b>Oslo</b>": 6, "(empty)": 6}
    assert slices["zurich"]["metrics"]["exact_match"] == fmean(one.prediction == one.reference for one in in_zurich)
    assert (list(details["fields"]), result["gate"]["guards"][0]["passed"]) == (["hue"], False)
    report = Path(result["run_dir"], "report.html").read_text()
    assert all(f'<td class="text">{text}</td>' in report for text in ("hue", "&lt;b&gt;Oslo&lt;/b&gt;"))
    (run,) = stored_runs("tiny")
    assert b"urich" not in b"".join(map(run.artifacts.read, run.artifacts.files())) + json.dumps(run.tags).encode()


def local_task(rows, name="arc_local"):
    """As the harness's own arc_easy, on a file."""
    Path("tasks").mkdir(exist_ok=True)
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    task |= {"output_type": "multiple_choice", "test_split": "test", "doc_to_choice": "{{choices.text}}"}
    task |= {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_target": "{{choices.label.index(answerKey)}}"}
    task["metric_list"] = [
        {"metric": one, "aggregation": "mean", "higher_is_better": True} for one in ("acc", "acc_norm")
    ]
    write_jsonl(Path("tasks", "rows.jsonl"), rows)
    Path("tasks", f"{name}.yaml").write_text(yaml.safe_dump(task))
    return f"tasks/{name}.yaml"


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")


def test_a_suite_scores_as_the_harnesss_own_command_does(regraft, base, shared_data):
    with (shared_data / "arc_easy" / "test.jsonl").open() as lines:
        task = local_task(list(map(json.loads, islice(lines, 40))))
    ours = regraft("evaluate", base, f"--evaluate.suites={task}")
    words = ["--model=hf", f"--model_args=pretrained={base},dtype=float32", "--device=cpu", "--tasks=arc_local.yaml"]
    subprocess.run([sys.executable, "-m", "lm_eval", *words, "--log_samples", "-o", "out"], cwd="tasks", check=True)
    theirs = json.loads(next(Path("tasks").rglob("results_*.json")).read_text())["results"]["arc_local"]
    assert ours["metrics"]["suites"]["arc_local"]["candidate"] == {
        one: theirs[f"{one},none"] for one in ("acc", "acc_norm")
    }
    samples = map(json.loads, next(Path("tasks").rglob("samples_*.jsonl")).read_text().splitlines())
    kept = EvalFolder(root=ours["eval_dir"]).suite_scores()["arc_local"]["candidate"].samples["acc_norm"]
    assert kept == {f"arc_local/{one['doc_id']}": one["acc_norm"] for one in samples}
    assert set(kept.values()) == {0, 1}


def test_forgetting_blocks_a_promotion(retrain, colours):
    labels = sorted({row["label"] for row in colour_rows(3)})
    choices = {"text": labels, "label": labels}
    task = Path(
        local_task(
            [{"question": row["text"], "choices": choices, "answerKey": row["label"]} for row in colour_rows(30)]
        )
    )
    task.write_text(
        yaml.safe_dump(yaml.safe_load(task.read_text()) | {"doc_to_text": "{{question}}", "target_delimiter": "\n"})
    )
    suite = {"evaluate.suites": str(task), "gate.guards": [{"suite": "arc_local", "metric": "acc", "max_drop": 0.1}]}
    assert retrain(colours(3) | suite)["gate"]["promoted"]
    result = retrain(colours(2) | suite | {"gate.min_gain": -9, "gate.hold_suspicious": False})
    scores = result["metrics"]["suites"]["arc_local"]
    assert (scores["champion"]["acc"], scores["candidate"]["acc"]) == (1, pytest.approx(2 / 3))
    assert result["gate"]["outcome"] == "rejected"
    assert "of 30 samples, 10 are worse and 0 better" in result["gate"]["reason"]
    assert "The suite arc_local" in Path(result["run_dir"], "report.html").read_text()


def test_a_suites_guard_knows_when_lower_is_better():
    def scores(*samples):
        return SuiteScores(
            metrics={}, samples={"brier": dict(zip("ab", samples, strict=True))}, lower_is_better=["brier"]
        )

    guard, models = Guard(metric="brier", suite="s", max_drop=0), {"candidate": scores(0, 0.5), "base": scores(1, 0.5)}
    assert [check_suite(guard, models, rival, "it").passed for rival in ("base", "champion")] == [True, False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"evaluate__slices": "languge"}, "line 1: evaluate.slices needs the column 'languge'"),
        ({"evaluate__metrics": "json_fields"}, "json_fields needs a JSON object"),
        ({"evaluate__suites": "no.yaml"}, "no.yaml does not exist"),
        ({"evaluate__suites": "config.yaml"}, "config.yaml cannot be loaded"),
        ({"evaluate__suites": [{"task": "a", "shot": 1}]}, "A suite has no key 'shot'"),
        ({"evaluate__suites": "a,x/a.yaml"}, "two are called 'a'"),
        ({"gate__guards": [{"suite": "a", "metric": "acc", "floor": 0}]}, "evaluate.suites has no 'a'"),
        ({"gate__guards": [{"metric": "acc", "floor": 0}]}, "'acc' is no metric"),
        (
            {"evaluate__suites": "tasks/a.yaml", "gate__guards": [{"suite": "a", "metric": "acc_nrm", "floor": 0}]},
            "a has no 'acc_nrm' for each sample. Did you mean 'acc_norm'",
        ),
    ],
)
def test_bad_settings_are_refused_before_training(plan, inline_jobs, settings, message):
    local_task([{"question": "?", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "answerKey": "A"}], "a")
    with pytest.raises(InputError, match=message):
        plan(**settings)
