"""Scores of sampled answers, the gate against a collapse, the report, erasing, and the shipped three steps."""

import csv
import runpy
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft import flows
from regraft.data.store import read_eval_rows
from regraft.evaluation.results import EvalFolder
from regraft.tracking.store import tracking_uri

from rewards import LETTERS, function, letters, plain_sample, prompt_rows, token_log_probs
from tiny import byte_tokenizer, parity_rows, save_base, write_jsonl

EXAMPLE = Path(__file__).parents[3] / "configs" / "rlhf"
SMALL = {"rl.group_size": 8, "rl.max_new_tokens": 8, "train.eps": 1e-8, "lora.rank": 16, "lora.alpha": 32}


def prompts(**more):
    files = {"data.train": prompt_rows(40), "data.eval": prompt_rows(30, start=100)}
    return SMALL | {key: str(write_jsonl(Path(f"{key}.jsonl"), rows)) for key, rows in files.items()} | more


def test_scores_are_those_of_plain_samples(plan, finish, base, regraft, config_file):
    settings = prompts() | {"rl.rewards": [function(LETTERS), "answer_length"], "rl.reward_weights": [2, 0.01]}
    settings |= {"rl.temperature": 0.7, "evaluate.limit": 6}
    sets = {"evaluate.sets.forgetting": write_jsonl(Path("f.jsonl"), parity_rows(4, start=300))}
    sets |= {
        "evaluate.sets.more.path": write_jsonl(Path("m.jsonl"), prompt_rows(3, 400)),
        "evaluate.sets.more.task": "rl",
    }
    finish(run := plan(**settings | sets))
    folder, tokenizer = EvalFolder(root=run.folder.eval), AutoTokenizer.from_pretrained(base)
    seeds = {f"{held.row.id:016x}": held.inputs for held in read_eval_rows(run.data.held_out.path)}
    models = {
        role: AutoModelForCausalLM.from_pretrained(one)
        for role, one in [("candidate", run.folder.merged), ("base", base)]
    }
    for role, model in models.items():
        for row in folder.outcomes(role):
            prompt, end = tokenizer.encode(row.prompt), tokenizer.eos_token_id
            sampled = plain_sample(model, prompt, seeds[row.row_id], 8, 0.7, [end])
            assert row.prediction == tokenizer.decode([one for one in sampled if one != end])
            assert row.scores["reward"] == pytest.approx(2 * letters(row.prediction) - 0.01 * len(row.prediction))
            with torch.no_grad():
                read = token_log_probs(
                    models["base"], prompt, [*tokenizer.encode(row.prediction, split_special_tokens=True), end]
                )
            assert row.base_loss == pytest.approx((-read.sum().item(), len(read)), rel=1e-4)
    assert list(folder.scores("forgetting").metrics["base"]) == ["loss", "exact_match"]
    assert "reward" in folder.scores("more").metrics["base"]
    flags = [f"--{key}={value}" for key, value in settings.items()]
    alone = regraft("evaluate", run.folder.adapter, config_file, *flags)["metrics"]["candidate"]
    assert alone == pytest.approx(folder.scores().metrics["candidate"], rel=1e-3)


def test_a_gain_is_promoted_and_a_collapse_into_repeated_praise_is_not(retrain, regraft, config_file):
    result = retrain(settings := prompts() | {"rl.rewards": [function(LETTERS)], "train.max_steps": 24})
    assert (result["gate"]["outcome"], result["gate"]["metric"]) == ("promoted", "reward"), result["gate"]
    client = MlflowClient(tracking_uri())
    logged = client.get_run(result["mlflow_run_id"]).data.metrics
    assert all(logged[f"train/{name}"] > 0 for name in ("reward", "kl", "entropy", "length"))
    assert "samples.csv" in {one.path for one in client.list_artifacts(result["mlflow_run_id"])}
    report = Path(result["run_dir"], "report.html").read_text()
    assert all(words in report for words in ("Samples of training", "The metrics of training", "Guard holds"))
    assert regraft("predict", "models:/tiny@champion", "is 3 even?", "--max-new-tokens=2")["predictions"][0][
        "prediction"
    ]
    assert retrain(settings)["skipped"]

    praise = function("def praise(completions, **_):\n    return [one.count('yes') for one in completions]", "praise")
    wild = retrain(
        settings | {"rl.rewards": [praise], "train.max_steps": 40, "lora.whole_modules": ["lm_head"], "train.lr": 0.03}
    )
    assert wild["metrics"]["candidate"]["reward"] > wild["metrics"]["champion"]["reward"] + 3
    assert (wild["gate"]["outcome"], "A guard blocks" in wild["gate"]["reason"]) == ("rejected", True)

    file = Path(result["run_dir"], "samples.csv")
    with file.open(encoding="utf-8-sig", newline="") as text:
        asked = next(csv.DictReader(text))["prompt"]
    regraft("erase", "tiny", write_jsonl(Path("erase.jsonl"), [{"prompt": asked}]), "--yes")
    copy = Path(client.download_artifacts(result["mlflow_run_id"], "samples.csv"))
    assert not any(asked.strip() in one.read_text() for one in (file, copy, file.with_name("report.html")))


def test_samples_stay_out_of_mlflow_if_text_does(retrain):
    result = retrain(prompts() | {"rl.rewards": ["repetition"], "train.max_steps": 1, "evaluate.log_text": False})
    folder = Path(MlflowClient(tracking_uri()).download_artifacts(result["mlflow_run_id"], ""))
    assert "really" in Path(result["run_dir"], "report.html").read_text()
    assert not [file.name for file in folder.rglob("*") if file.is_file() and b" even?" in file.read_bytes()]


def test_a_sweep_a_tune_and_an_incremental_night(retrain, regraft, config_file):
    settings = prompts() | {"rl.rewards": [function(LETTERS)], "rl.group_size": 2, "train.max_steps": 2}
    flags = [f"--{key}={value}" for key, value in settings.items()]
    settings |= {"gate.check_answers": False, "gate.min_gain": -9, "retrain.incremental": True}
    assert retrain(settings)["gate"]["outcome"] == "promoted"
    write_jsonl(Path(settings["data.train"]), prompt_rows(44))
    assert retrain(settings)["train"]["kind"] == "incremental"
    swept = regraft("sweep", config_file, *flags, "--sweep.space.rl.kl=[0,1]")
    tuned = regraft("tune", config_file, *flags, "--tune.space.train.micro_batch_tokens=[64,512]", "--tune.steps=1")
    assert [trial["status"] for found in (swept, tuned) for trial in found["trials"]] == ["ok"] * 4


def test_the_shipped_steps_fine_tune_train_a_reward_model_and_improve_the_champion(retrain, tmp_path, monkeypatch):
    rows = [
        (f"Film {n} of ours {'yes yes' if n % 2 else 'no no'}", ("negative", "positive")[n % 2], "imdb")
        for n in range(300)
    ]
    with Path("reviews.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label", "source"), *rows])
    runpy.run_path(str(EXAMPLE / "make_rows.py"))["make_rows"](Path("reviews.csv"), tmp_path / "rows")
    monkeypatch.setenv("REVIEWS", str(tmp_path / "rows"))
    tiny = {"model.base": str(save_base(tmp_path / "base", tokenizer=byte_tokenizer(None))), "train.max_steps": 30}
    own = [{"train.lr": 0.02, "lora.whole_modules": ["lm_head"]}, {"train.lr": 0.01}, {"train.lr": 0.003}]
    own[2] |= {"gate.check_answers": False, "rl.max_new_tokens": 4}  # All good answers are one and the same here.
    own[2]["evaluate.metrics"] = []
    steps = [
        flows.retrain([str(file)], tiny | more) for file, more in zip(sorted(EXAMPLE.glob("*.yaml")), own, strict=True)
    ]
    assert [(one["gate"]["outcome"], one["gate"]["compared_with"]) for one in steps] == [
        ("promoted", None),
        ("promoted", None),
        ("promoted", 1),
    ], steps[-1]["gate"]
    folder = EvalFolder(root=Path(steps[2]["run_dir"], "eval"))
    before, after = (
        sum("yes" in row.prediction for row in folder.outcomes(role)) for role in ("champion", "candidate")
    )
    assert after > 1.4 * before

    last = [str(EXAMPLE / "3-rl.yaml")], tiny | own[2]
    assert flows.retrain(*last)["skipped"]
    better = flows.retrain([str(EXAMPLE / "2-reward-model.yaml")], tiny | own[1] | {"seed": 1, "gate.min_gain": -1})
    assert better["gate"]["outcome"] == "promoted"
    assert flows.retrain(*last)["run_dir"] != steps[2]["run_dir"]
