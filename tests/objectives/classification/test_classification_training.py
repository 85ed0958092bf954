"""Training against a textbook loop on plain PEFT, the choice of the candidate, and the merged folder."""

import csv
import json
import shutil
import sys
import urllib.request
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from regraft.evaluation.results import EvalFolder
from regraft.objectives.classification import fitting
from regraft.objectives.classification.classifier import Abstention, Classifier
from regraft.objectives.classification.store import LabelStore
from regraft.registry.lookup import find_version
from regraft.runs.run import ensure_merged, ready_for_training
from regraft.search.tune import tune
from regraft.training.checkpoints import ensure_final_adapter, latest_checkpoint, read_history
from regraft.training.launch import ensure_trained
from regraft.training.schedule import BatchOrder

from classifiers import KINDS, kind_rows, pair_rows, plain_probabilities, tag_rows
from embedders import TOPICS, save_encoder, vector_of
from reference import assert_same_weights, weights_of
from servers import free_port, is_healthy, running
from tiny import save_base, write_jsonl

LEARNS = {"train__max_steps": 40, "train__batch_size": 8, "train__eps": 1e-8, "train__lr": 0.003}
PAIR = {"data__prompt": ["{first}", "b {second}"]}


def textbook_training(run, rows, layer):
    """Every text goes through the model alone. Returns the weights and each step's loss."""
    base, plan = transformers.AutoModel.from_pretrained(run.base.folder), run.plan
    model = PeftModel.from_pretrained(base, run.folder.initial_adapter, is_trainable=True).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.base.folder)
    weight, bias = map(torch.from_numpy, layer.weight_and_bias())

    def unit_vector(row):
        return functional.normalize(vector_of(model, tokenizer.encode(row["text"]), "mean"), dim=0)

    with torch.no_grad():
        aside = LabelStore(run.data.folder).calibrates
        frozen = [(row, unit_vector(row)) for at, row in enumerate(rows) if not aside[at]]

    def loss_of(row):
        logits = weight @ (vector := unit_vector(row)) + bias
        if isinstance(row["label"], str):
            near = [(other["label"], (20 * vector @ own).exp()) for other, own in frozen if other is not row]
            alike = sum(one for label, one in near if label == row["label"]) / sum(one for _, one in near)
            return -logits.log_softmax(0)[layer.labels.index(row["label"])] - (alike.log() if alike else 0)
        signs = torch.tensor([1 if label in row["label"] else -1 for label in layer.labels])
        return -functional.logsigmoid(signs * logits).sum()

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, betas=plan.betas, eps=plan.eps, weight_decay=0)
    order, losses = BatchOrder(LabelStore(run.data.folder), plan.seed, plan.batch_size), []
    for step in range(1, plan.steps + 1):
        (loss := torch.stack([loss_of(rows[at]) for at in order.positions(step)]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, plan.max_grad_norm)
        optimizer.param_groups[0]["lr"] = plan.lr_at(step)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return get_peft_model_state_dict(model, save_embedding_layers=False), losses


@pytest.mark.parametrize(
    ("rows", "engine"),
    [
        ([*kind_rows(9), {"text": "tiger", "label": "alone"}], {"train__micro_batch_tokens": 24}),
        (tag_rows(40), {"train__fast_path": False}),
        (kind_rows(40), {"train__ranks": 2, "train__zero": 3, "train__micro_batch_tokens": 12}),
    ],
    ids=["in chunks", "several labels", "sharded"],
)
def test_a_paused_run_goes_on_to_the_weights_of_a_textbook_loop(
    plan_classifier, inline_jobs, one_rank_world, monkeypatch, rows, engine
):
    ready_for_training(run := plan_classifier(rows, train__max_steps=4))
    ensure_trained(run.train_job.model_copy(update={"pause_at": 2}))
    layer = Classifier.read(latest_checkpoint(run.folder.checkpoints), "")
    shutil.rmtree("home/cache/baselines")
    monkeypatch.setattr(fitting, "USUAL_STRENGTH", 1.0)  # as if another machine fitted another layer
    ready_for_training(run := plan_classifier(rows, train__max_steps=4, **engine))
    ensure_trained(run.train_job)
    checkpoint = latest_checkpoint(run.folder.checkpoints)
    weights, losses = textbook_training(run, rows, layer)
    assert [step.loss for step in read_history(run.folder.history)] == pytest.approx(losses, rel=1e-3)
    assert_same_weights(weights_of(checkpoint), weights, tolerance=1e-4)


def predicted(regraft, model, rows):
    return regraft("predict", model, "--file", write_jsonl(Path("asked.jsonl"), rows))["predictions"]


@pytest.mark.parametrize(
    ("family", "make_rows", "settings"),
    [
        ("sentence model", tag_rows, {}),
        ("bert", pair_rows, PAIR),
        ("mpnet", kind_rows, {}),
        ("llama", pair_rows, PAIR | {"data__max_length": 48}),
    ],
)
def test_the_merged_folder_gives_predicts_probabilities_in_sentence_transformers(
    plan_classifier, finish, regraft, encoder, tmp_path, family, make_rows, settings
):
    base = encoder
    if family != "sentence model":
        masked = transformers.AutoModelForMaskedLM
        base = save_base(tmp_path / "b") if family == "llama" else save_encoder(tmp_path / "b", family, masked)
    held_out = make_rows(24, start=300)
    finish(run := plan_classifier(make_rows(96), held_out, model__base=base, **LEARNS | settings))
    asked = [*held_out[:7], dict.fromkeys(held_out[0], f"Stone [SEP] é {'river ' * 90}")]
    texts = [row["text"] if "text" in row else [row["first"], f"b {row['second']}"] for row in asked]
    texts[-1] = texts[-1].strip() if isinstance(texts[-1], str) else [text.strip() for text in texts[-1]]
    found = predicted(regraft, run.folder.root, asked)
    for own, expected in zip(found, plain_probabilities(run.folder.merged, texts), strict=True):
        assert own["scores"] == pytest.approx(expected, abs=2e-4)
    outcomes = EvalFolder(root=run.folder.eval).outcomes("candidate")[:7]
    assert [row.confidence for row in outcomes] == pytest.approx([row["confidence"] for row in found[:7]], abs=2e-4)
    for row, own, outcome in zip(asked, found, outcomes, strict=False):
        assert (outcome.prediction, outcome.scores["exact_match"]) == (own["prediction"], own["label"] == row["label"])
        if isinstance(row["label"], str):
            assert np.exp(-outcome.loss_sum) == pytest.approx(own["scores"][row["label"]], abs=2e-4)
    assert EvalFolder(root=run.folder.eval).scores().metrics["candidate"]["exact_match"] >= 0.75


@torch.no_grad()
def assert_fitted_without_the_calibration_rows(run, rows, folder, adapters, strength):
    """Calibration only scales a layer, so its weights point where scikit-learn's do."""
    learnt = [row for row, aside in zip(rows, LabelStore(run.data.folder).calibrates, strict=True) if not aside]
    tokenizer, vectors = transformers.AutoTokenizer.from_pretrained(run.base.folder), []
    for adapter in adapters:
        model = PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(run.base.folder), adapter).eval()
        vectors += [vector_of(model, tokenizer.encode(row["text"]), "mean") for row in learnt]
    units, labels = functional.normalize(torch.stack(vectors)).numpy(), [row["label"] for row in learnt] * len(adapters)
    scaled = (units - units.mean(0)) / np.sqrt(units.var(0).sum())
    expected = LogisticRegression(C=strength, tol=1e-8).fit(scaled, labels).coef_
    found = Classifier.read(folder, "").weight_and_bias()[0]
    np.testing.assert_allclose(found / np.linalg.norm(found), expected / np.linalg.norm(expected), atol=1e-3)


def test_fine_tuning_that_does_not_help_leaves_the_frozen_classifier_as_the_candidate(plan_classifier, finish):
    finish(good := plan_classifier(rows := kind_rows(96), **LEARNS))
    frozen, tuned = good.folder.initial_adapter, good.folder.adapter
    assert_fitted_without_the_calibration_rows(good, rows, latest_checkpoint(good.folder.checkpoints), [frozen], 10)
    assert_fitted_without_the_calibration_rows(good, rows, tuned, [frozen, tuned], 3)
    finish(ruined := plan_classifier(kind_rows(96), **LEARNS | {"train__lr": 30, "train__max_steps": 5}))
    assert [run.objective.findings(run).figures["candidate"] for run in (good, ruined)] == ["fine-tuned", "frozen"]
    assert "that classifier is the candidate" in ruined.objective.findings(ruined).sentences[1]
    for run, is_same in ((good, False), (ruined, True)):
        scores = EvalFolder(root=run.folder.eval).scores().metrics
        assert (scores["candidate"] == pytest.approx(scores["base"], abs=1e-4)) == is_same


def test_labels_with_a_single_row_do_not_flatten_the_confidence(plan_classifier, finish, caplog):
    rare = [{"text": f"{word} {word}", "label": f"about {word}"} for word in TOPICS[3:]]
    rows, held_out = (
        [{"text": f"{f'{TOPICS[n % 3]} ' * 4}{n}", "label": KINDS[n % 3]} for n in numbers]
        for numbers in (range(9), range(10, 40))
    )
    finish(run := plan_classifier(rows + rare, held_out))
    scores = EvalFolder(root=run.folder.eval).scores().metrics["candidate"]
    assert (scores["exact_match"], scores["ece"] < 0.2, "too few rows" in caplog.text) == (1, True, False)
    finish(plan_classifier(rows[:3], held_out))
    assert "too few rows to calibrate" in caplog.text


def test_changed_labels_come_first_among_the_suspects_in_a_file_that_runs_no_formula(plan_classifier, train):
    rows = [row | {"text": f"={row['text'].split()[-2]} {n % 5}", "n": n} for n, row in enumerate(kind_rows(120))]
    rows = [row | {"text": f"{row['text']}{' a' * (row['n'] // 15)}"} for row in rows]
    changed = {n: KINDS[(n + 1) % 3] for n in (7, 32, 54, 81, 100)}
    run = train(plan_classifier([row | {"label": changed.get(n, row["label"])} for n, row in enumerate(rows)]))
    (file,) = run.objective.findings(run).files
    first = list(csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()))[:5]
    found = {int(one["row"].split()[-1]) - 1: (one["text"], one["label"], one["suggested"]) for one in first}
    assert found == {n: (f"'{rows[n]['text']}", label, rows[n]["label"]) for n, label in changed.items()}


def test_a_checkpoint_merges_and_a_resized_adapter_keeps_its_labels(plan_classifier, train, regraft):
    run = train(plan_classifier(kind_rows(96), **LEARNS))
    ensure_final_adapter(run.folder.checkpoints, run.plan.steps, Path("checkpoint").absolute())
    regraft("merge", "checkpoint", "--out=merged")
    regraft("adapter", "resize", run.folder.adapter, "--rank=8", "--out=wider")
    rows = kind_rows(3, start=300)
    assert [one["label"] for one in predicted(regraft, "merged", rows)] == KINDS
    own, resized = (
        [one["confidence"] for one in predicted(regraft, model, rows)] for model in (run.folder.adapter, "wider")
    )
    assert resized == pytest.approx(own, abs=1e-4)


def test_mlflows_server_answers_as_for_a_completion_model_and_needs_no_regraft(
    plan_classifier, train, regraft, on_server, tmp_path
):
    run = train(plan_classifier(kind_rows(96), **LEARNS, data__prompt="on: {text}"))
    texts, saved = [{"text": "river"}, {"text": "apple river"}], run.folder.adapter / "classifier.json"
    between = np.mean([one["confidence"] for one in predicted(regraft, run.folder.adapter, texts)])
    abstention = Abstention(target_precision=0.9, threshold=between, is_confirmed=True)
    Classifier.load(saved).model_copy(update={"abstention": abstention}).save(saved)
    ensure_merged(run)
    regraft("promote", run.folder.root)
    expected = predicted(regraft, address := f"models:/{on_server}@champion", texts)
    assert [(one["prediction"], one["label"], one["abstained"]) for one in expected] == [
        ("water", "water", False),
        ("", None, True),
    ]
    regraft("export", address, "--out=exported")
    assert plain_probabilities("exported", ["on: river"])[0] == pytest.approx(expected[0]["scores"], abs=2e-4)
    shutil.rmtree("home")
    (tmp_path / "regraft.py").write_text("raise ImportError")  # The server starts in this folder.
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", address, "-p", port, "--env-manager", "local"]
    environment = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "PYTHONPATH": str(tmp_path)}
    with running(command, tmp_path / "serve.log", lambda: is_healthy(url), environment):
        for own in expected:
            body = json.dumps({"prompt": own["input"]["text"], "max_tokens": 9}).encode()
            request = urllib.request.Request(f"{url}/invocations", body, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request) as reply:
                (choice,) = json.load(reply)[0]["choices"]
            assert (choice["text"], choice["label"]) == (own["prediction"], own["label"])
            assert choice["scores"] == pytest.approx(own["scores"], abs=2e-4)


def test_mlflow_takes_a_pair_apart_or_joined_and_gives_a_bf16_models_confidence_in_full(
    plan_classifier, train, regraft
):
    ensure_merged(run := train(plan_classifier(pair_rows(48), pair_rows(6, 300), merge__dtype="bf16", **PAIR)))
    regraft("promote", run.folder.root)
    served = mlflow.pyfunc.load_model(find_version("models:/tiny@champion").source)
    requests = [{"prompt": "on c", "text_pair": "river"}, {"prompt": "on c\n\nriver\n"}, {"prompt": "apple"}]
    rows = [{"first": "on c", "second": "river"}] * 2 + [{"first": "apple", "second": ""}]
    asked = write_jsonl(Path("asked.jsonl"), rows)
    expected = regraft("predict", run.folder.merged, "--file", asked, "--dtype=fp32")["predictions"]
    for request, own in zip(requests, expected, strict=True):
        assert served.predict([request])[0]["choices"][0]["scores"] == pytest.approx(own["scores"], abs=2e-4)


def test_a_quantised_base_is_tuned_and_evaluate_repeats_an_extra_sets_scores(
    plan_classifier, finish, regraft, tmp_path
):
    other = write_jsonl(tmp_path / "other.jsonl", kind_rows(12, start=900))
    tuning = {"train__tune": True, "tune__space": {"train.micro_batch_tokens": [32, 64]}, "tune__steps": 1}
    run = plan_classifier(model__quantization="nf4", evaluate__sets={"other": str(other)}, **tuning)
    assert [trial["status"] for trial in tune(run).trials] == ["ok", "ok"]
    finish(run)
    flags = ["--data.eval=other.jsonl", f"--model.base={run.base.folder}", "--task=classification"]
    found = regraft("evaluate", run.folder.merged, "config.yaml", *flags)["metrics"]["candidate"]
    expected = EvalFolder(root=run.folder.eval).scores("other").metrics["candidate"]
    assert found == pytest.approx(expected, abs=1e-4)
