"""A reward model against a textbook loop and TRL, and its merged folder in plain transformers and in service."""

import json
from pathlib import Path

import datasets
import mlflow
import peft
import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from regraft import InputError, RegraftError
from regraft.evaluation.results import EvalFolder
from regraft.merge import merging
from regraft.objectives.preference.store import PreferenceStore
from regraft.runs.run import ensure_merged
from regraft.training.checkpoints import read_history
from regraft.training.deepspeed import FlatAdapter

from preferences import pair_rows, thumb_rows
from reference import assert_same_weights, forget_after, losses_of, state_of, steps_of_adam, weights_of
from served import serving
from tiny import byte_tokenizer, chat, save_base, sentencepiece_tokenizer, write_jsonl

MIXED = [*pair_rows(10), *thumb_rows(6, start=50)]
TASK = {"task": "reward_model", "data__eval_fraction": 0}


def adapted(run, adapter, **options):
    base = AutoModelForSequenceClassification.from_pretrained(run.base.folder, num_labels=1)
    return peft.PeftModel.from_pretrained(base, adapter, **options).eval()


def score(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0, 0] if ids else torch.zeros(())


def as_a_chat(tokenizer, prompt, answer):
    return tokenizer.apply_chat_template(chat(prompt, answer)["messages"], tokenize=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"train__micro_batch_tokens": 64},
        {"train__fast_path": False},
        {"train__ranks": 2, "train__micro_batch_tokens": 64},
        {"train__ranks": 2, "train__zero": 3},
    ],
    ids=str,
)
def test_it_follows_a_textbook_loop(plan, train, settings):
    """The last batch of an epoch has one row."""
    run = train(plan(MIXED, **TASK, **settings))
    model, store = adapted(run, run.folder.initial_adapter, is_trainable=True), PreferenceStore(run.data.folder)

    def loss_at(step):
        rows = run.plan.batch_order(store).positions(step)
        good, bad = (
            torch.stack([score(model, store.sequence(row, side).input_ids) for row in rows]) for side in (0, 1)
        )
        return -logsigmoid(good - bad).mean()

    weights, losses, norms = steps_of_adam(run, model, loss_at)
    assert state_of(run).takes_packs == ("train__fast_path" not in settings)
    assert losses_of(run) == pytest.approx(losses, rel=1e-4)
    assert [step.grad_norm for step in read_history(run.folder.history)] == pytest.approx(norms, rel=1e-3)
    assert_same_weights(weights_of(run.folder.adapter), weights, tolerance=1e-4)


def test_a_resumed_run_ends_with_the_same_weights_and_can_be_continued(plan, train):
    run = train(plan(MIXED, **TASK, train__save_every=3, lora__dropout=0.2))
    unbroken = weights_of(run.folder.adapter)
    forget_after(run, 3)
    assert state_of(train(run)).resumed_from_step == 3
    assert_same_weights(weights_of(run.folder.adapter), unbroken, tolerance=0)
    child = train(plan(MIXED, **TASK, lora__continue_from=run.folder.adapter, train__max_steps=1))
    assert_same_weights(weights_of(child.folder.initial_adapter), unbroken, tolerance=1e-6)
    with pytest.raises(InputError, match="is a reward model, and this run trains a language model"):
        plan(MIXED, lora__continue_from=run.folder.adapter)


def test_full_fine_tuning_gives_the_same_weights_at_any_stage(plan, train):
    whole = TASK | {"lora__whole_modules": "all", "train__lr": 1e-3, "train__max_steps": 3}
    alone = weights_of((run := train(plan(MIXED, **whole))).folder.adapter)
    forget_after(run, 0)
    assert_same_weights(
        weights_of(train(plan(MIXED, **whole, train__ranks=2, train__zero=3)).folder.adapter), alone, 1e-4
    )
    assert not ensure_merged(run)


@pytest.mark.parametrize(
    ("family", "tokenizer", "settings"),
    [
        ("llama", byte_tokenizer(), {}),
        ("llama", sentencepiece_tokenizer(), {"model__new_tokens": ["<tag>"]}),
        ("gpt2", byte_tokenizer(None), {"merge__dtype": "bf16"}),
    ],
    ids=["chat", "texts", "gpt2"],
)
def test_plain_transformers_gives_the_same_scores_in_a_padded_batch(
    plan, finish, tmp_path, family, tokenizer, settings
):
    base, held_out = save_base(tmp_path / "base", family, tokenizer), pair_rows(6, start=100)
    files = {"data__train": write_jsonl(Path("t.jsonl"), MIXED), "data__eval": write_jsonl(Path("e.jsonl"), held_out)}
    finish(run := plan(task="reward_model", model__base=base, **files, **settings))
    model, tokenizer = (
        kind.from_pretrained(run.folder.merged) for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    texts = [
        as_a_chat(tokenizer, row["prompt"], row[side])
        if tokenizer.chat_template
        else row["prompt"] + row[side] + tokenizer.eos_token
        for row in held_out
        for side in ("chosen", "rejected")
    ]
    good, bad = (
        model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.float().view(-1, 2).detach().unbind(1)
    )
    folder, tolerance = EvalFolder(root=run.folder.eval), 0.03 if settings.get("merge__dtype") else 1e-4
    found = torch.tensor([row.log_ratios for row in folder.outcomes("candidate")])
    torch.testing.assert_close(found, torch.stack([good, bad], 1), atol=tolerance, rtol=0)
    assert found.abs().max() > 0.1
    metrics, right = folder.scores().metrics, (found[:, 0] > found[:, 1]).float().mean().item()
    expected = {"preference_accuracy": right, "loss": -logsigmoid(good - bad).mean().item()}
    assert metrics["candidate"] == pytest.approx(expected, abs=tolerance)
    assert metrics["base"] == pytest.approx({"preference_accuracy": 0.5, "loss": 0.6931}, abs=1e-4)
    assert json.loads((run.folder.merged / "regraft.json").read_text())["format_version"] == 5


def test_a_merge_that_loses_the_head_is_refused(plan, train, monkeypatch):
    save = merging.save_weights
    monkeypatch.setattr(merging, "save_weights", lambda model, out: (model.score.weight.data.zero_(), save(model, out)))
    with pytest.raises(RegraftError, match="does not behave like the adapter"):
        ensure_merged(train(plan(MIXED, **TASK)))


def test_it_is_promoted_and_gives_the_same_score_wherever_it_is_asked(retrain, regraft, config_file):
    files = {"data.train": pair_rows(60), "data.eval": pair_rows(20, start=100)}
    rows = {key: [row | {"chosen": "yes", "rejected": "no, odd"} for row in own] for key, own in files.items()}
    settings = {key: str(write_jsonl(Path(f"{key}.jsonl"), own)) for key, own in rows.items()}
    result = retrain(settings | {"task": "reward_model"})
    assert (result["gate"]["outcome"], result["gate"]["metric"]) == ("promoted", "preference_accuracy")
    assert "Scores of Candidate" in Path(result["run_dir"], "report.html").read_text()
    model, tokenizer = (
        kind.from_pretrained(result["merged_dir"]) for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    texts = [as_a_chat(tokenizer, "is 7 even?", answer) for answer in ("yes", "")]
    expected = pytest.approx([score(model, tokenizer.encode(text)).item() for text in texts], abs=1e-4)

    asked = [chat("is 7 even?", "yes"), {"prompt": "is 7 even?", "completion": ""}]
    for name in ("models:/tiny@champion", result["adapter_dir"]):
        found = regraft("predict", name, "--file", write_jsonl(Path("asked.jsonl"), asked))["predictions"]
        assert [row["reward"] for row in found] == expected
    assert "Give both as JSON" in regraft("predict", result["run_dir"], "is 7 even?", status=2)
    assert "no answer to score" in regraft("predict", result["run_dir"], '{"prompt": "7"}', status=2)
    with serving("tiny") as server:
        reply = server.http.post("/v1/classify", json={"input": asked}).json()
        assert [one["scores"]["reward"] for one in reply["data"]] == expected
        assert server.http.post("/v1/classify", json={"input": "bare text"}).status_code == 400
    mlflow.set_tracking_uri(f"sqlite:///{Path('home/mlflow.db').absolute()}")
    try:
        assert mlflow.pyfunc.load_model("models:/tiny@champion").predict(texts)["score"].tolist() == expected
    finally:
        mlflow.set_tracking_uri(None)
    alone = regraft("evaluate", result["run_dir"], config_file, f"--data.eval={settings['data.eval']}")
    assert alone["metrics"]["candidate"] == pytest.approx(result["metrics"]["candidate"])
    regraft("export", result["run_dir"], "--out", "exported")
    assert score(AutoModelForSequenceClassification.from_pretrained("exported"), [5]) == score(model, [5])
    assert "language model" in regraft("export", result["run_dir"], "--format=gguf", "--out", "gguf", status=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"evaluate__metrics": ["exact_match"]}, "exact_match cannot be measured on a reward model"),
        ({"reward_model__rejected": "{rejected}"}, "reward_model.rejected goes with data.prompt"),
        ({"preference__beta": 1}, "preference.beta has no effect on the task 'reward_model'"),
    ],
)
def test_what_does_not_fit_is_refused(plan, settings, message):
    with pytest.raises(InputError, match=message):
        plan(MIXED, **TASK, **settings)


def test_an_architecture_without_such_a_head_is_refused(plan, train, tmp_path):
    with pytest.raises(InputError, match="cannot make a reward model of a mamba model"):
        train(plan(MIXED, **TASK, model__base=save_base(tmp_path / "mamba", "mamba")))


@pytest.mark.slow
def test_the_value_and_the_gradient_are_those_of_trl(plan, train, tmp_path, monkeypatch):
    """At a step where B is no longer zero. TRL tokenises the chats itself."""
    import trl

    rows = [
        {
            "chosen": chat(row["prompt"], row["chosen"])["messages"],
            "rejected": chat(row["prompt"], row["rejected"])["messages"],
        }
        for row in pair_rows(5)
    ]
    gradients, take = [], FlatAdapter.take_gradient
    monkeypatch.setattr(
        FlatAdapter, "take_gradient", lambda own: gradients.append((own, take(own))) or gradients[-1][1].clone()
    )
    run = train(plan(rows, **TASK, train__max_steps=3, train__save_every=1))
    model, tokenizer = (
        adapted(run, run.folder.checkpoints / "checkpoint-2", is_trainable=True),
        AutoTokenizer.from_pretrained(run.base.folder),
    )
    plainly = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = trl.RewardConfig(str(tmp_path / "trl"), per_device_train_batch_size=5, **plainly)
    peer = trl.RewardTrainer(model, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer)
    (value := peer.compute_loss(model, next(iter(peer.get_train_dataloader())))).backward()

    assert losses_of(run)[2] == pytest.approx(value.item(), rel=1e-5)
    theirs = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    adapter, gradient = gradients[-1]
    expected = peft.get_peft_model_state_dict(model, model.state_dict() | theirs)
    assert_same_weights(adapter.named(gradient), expected, tolerance=1e-5)


def test_the_head_starts_at_random_by_the_seed(plan, train):
    runs = (train(plan(MIXED, **TASK, train__max_steps=steps, seed=seed)) for seed, steps in [(0, 1), (0, 2), (1, 1)])
    first, again, other = (weights_of(run.folder.initial_adapter)["base_model.model.score.weight"] for run in runs)
    assert (first.equal(again), first.equal(other), first.norm().item()) == (True, False, pytest.approx(1, abs=0.4))
