"""GRPO against a textbook loop and against TRL, on every kind of engine, and what it says when it cannot learn."""

import csv
from pathlib import Path

import datasets
import peft
import pytest
import torch
from transformers import AutoTokenizer

from regraft import InputError
from regraft.objectives.rl.sampling import Sampler
from regraft.runs.run import ensure_merged
from regraft.training.checkpoints import read_history
from regraft.training.deepspeed import FlatAdapter

from reference import assert_same_weights, forget_after, losses_of, random_adapter, state_of, weights_of, with_adapter
from rewards import LETTERS, function, letters, plain_grpo, prompt_rows
from tiny import byte_tokenizer, save_base

SMALL = {"rl__group_size": 3, "rl__max_new_tokens": 6, "train__batch_size": 3, "train__max_steps": 3}


@pytest.fixture(scope="module")
def brief_base(tmp_path_factory):
    """It has so many EOS tokens that its answers end at different lengths."""
    folder = save_base(tmp_path_factory.mktemp("brief"))
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {[2, *range(200, 240)]}}}')
    return folder


@pytest.fixture
def plan_rl(plan, brief_base):
    def prepare(rows=None, **settings):
        usual = {"model__base": brief_base, "data__eval_fraction": 0, **SMALL}
        rewards = {} if "rl__rewards" in settings else {"rl__rewards": [function(LETTERS)]}
        return plan(rows or prompt_rows(7), **usual | rewards | settings)

    return prepare


def assert_follows_a_textbook_loop(run):
    weights, losses, norms, figures = plain_grpo(run)
    history = read_history(run.folder.history)
    assert losses_of(run) == pytest.approx(losses, abs=1e-5)
    assert [step.grad_norm for step in history] == pytest.approx(norms, rel=1e-3)
    assert_same_weights(weights_of(run.folder.adapter), weights, tolerance=1e-4)
    for step, expected in zip(history, figures, strict=True):
        if not run.config.rl.kl and step.step < run.plan.steps:
            del expected["kl"]
        assert {name: step.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert 0 < history[0].metrics["cut_short"] < 1


@pytest.mark.parametrize(
    "settings",
    [
        {"train__micro_batch_tokens": 32},
        {"rl__kl": 0.5, "rl__temperature": 0.7, "train__activation_checkpointing": True},
        {"rl__kl": 0.5, "rl__temperature": 1.5, "train__fast_path": False},
        {"rl__kl": 0.5, "train__ranks": 2, "train__micro_batch_tokens": 32},
        {"rl__kl": 0.5, "train__ranks": 2, "train__zero": 3},
    ],
    ids=str,
)
def test_it_follows_a_textbook_loop(plan_rl, train, settings):
    """The third step has one row, so that one of two processes samples nothing."""
    run = train(plan_rl(**settings))
    assert state_of(run).takes_packs == ("train__fast_path" not in settings)
    assert_follows_a_textbook_loop(run)


def test_compiled_blocks_sample_too(plan_rl, train, fresh_compiler, dynamo_alone):
    run = train(plan_rl(train__compile=True))
    assert state_of(run).compiled
    assert_follows_a_textbook_loop(run)


def test_the_reference_of_a_continued_adapter_is_that_adapter(plan_rl, train, brief_base, tmp_path):
    parent = random_adapter(brief_base, tmp_path / "parent", lora_alpha=8)
    assert_follows_a_textbook_loop(train(plan_rl(lora__continue_from=parent, rl__kl=1)))


def test_full_fine_tuning_gives_the_same_weights_at_any_stage(plan_rl, train):
    whole = {"lora__whole_modules": "all", "train__lr": 1e-3}
    alone = weights_of((run := train(plan_rl(**whole))).folder.adapter)
    forget_after(run, 0)
    assert_same_weights(weights_of(train(plan_rl(**whole, train__ranks=2, train__zero=3)).folder.adapter), alone, 1e-4)
    with pytest.raises(InputError, match=r"rl.kl needs the model of step 0"):
        plan_rl(**whole, rl__kl=0.1)


def test_a_resumed_run_ends_with_the_same_weights_and_samples_and_merges(plan_rl, train):
    run = train(plan_rl(train__max_steps=5, train__save_every=2, lora__dropout=0.2, rl__kl=0.1))
    unbroken, samples = weights_of(run.folder.adapter), (run.folder.root / "samples.csv").read_text("utf-8-sig")
    forget_after(run, 2)
    assert state_of(train(run)).resumed_from_step == 2
    assert_same_weights(weights_of(run.folder.adapter), unbroken, tolerance=0)
    assert (run.folder.root / "samples.csv").read_text("utf-8-sig") == samples
    with (run.folder.root / "samples.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows] == [*"1122334455"]
    assert all(float(row["reward"]) == pytest.approx(letters(row["answer"])) for row in rows)
    assert not ensure_merged(run)


@pytest.mark.parametrize(
    ("returned", "settings", "cause"),
    [
        ("1", {}, "all score alike, 1 on average. If that is low"),
        (
            "0",
            {"rl__max_new_tokens": 1, "rl__group_size": 2, "train__batch_size": 1, "seed": 1},
            "None of them ended in time",
        ),
        ("len(prediction)", {"rl__temperature": 1e-4}, "are all the same. Raise rl.temperature"),
        ("None", {}, "No answer got a reward"),
    ],
)
def test_a_run_in_which_no_group_differs_says_why(plan_rl, train, caplog, returned, settings, cause):
    reward = function(f"def flat(prediction, reference):\n    return {returned}", "flat")
    run = train(plan_rl(rl__rewards=[reward], train__max_steps=2, **settings))
    assert "The model is learning nothing: in 2 steps" in caplog.text
    assert cause in caplog.text
    assert cause in run.objective.findings(run).figures["learnt_nothing"]
    torch.testing.assert_close(weights_of(run.folder.adapter), weights_of(run.folder.initial_adapter))


def test_an_error_of_a_reward_names_the_row_and_the_function_in_any_process(plan_rl, train):
    source = "def fussy(prediction, reference, row):\n    return 1 / ('5' not in row['prompt'])"
    with pytest.raises(InputError, match=r"rows.jsonl line 6: the reward .*fussy.py:fussy failed .* ZeroDivisionError"):
        train(plan_rl(rl__rewards=[function(source, "fussy")], train__ranks=2))


def test_a_run_is_named_by_its_rewards_content_and_not_by_their_place(plan_rl):
    first = plan_rl().id
    Path("elsewhere").mkdir()
    Path("elsewhere/letters.py").write_text(LETTERS)
    assert plan_rl(rl__rewards=["elsewhere/letters.py:letters"]).id == first
    others = [plan_rl(rl__reward_weights=[2]), plan_rl(rl__kl=0.1), plan_rl(rl__rewards=[function(LETTERS + "#")])]
    assert len({first, *(run.id for run in others)}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("kl", [0, 0.3])
def test_the_value_and_the_gradient_are_those_of_trl(plan_rl, train, tmp_path, monkeypatch, kl):
    """At the second step, where the model has left the reference. TRL is handed the same samples."""
    import trl

    base, drawn, gradients = save_base(tmp_path / "base", tokenizer=byte_tokenizer(None)), [], []
    (base / "generation_config.json").write_text(f'{{"eos_token_id": {[0, *range(200, 240)]}}}')
    take, draw = FlatAdapter.take_gradient, Sampler.draw
    monkeypatch.setattr(
        FlatAdapter, "take_gradient", lambda own: gradients.append((own, take(own))) or gradients[-1][1].clone()
    )
    monkeypatch.setattr(Sampler, "draw", lambda own, groups: drawn.append(draw(own, groups)) or drawn[-1])
    source = (
        "def length(completion_ids, **_):\n    return [None if len(one) == 2 else one[0] for one in completion_ids]"
    )
    settings = {"rl__kl": kl, "rl__temperature": 0.8, "train__max_steps": 2, "train__save_every": 1}
    run = train(plan_rl(prompt_rows(3), model__base=base, rl__rewards=[function(source, "length")], **settings))

    drafts, scope = [draft for group in drawn[-1] for draft in group], {}
    exec(source, scope)
    model = with_adapter(base, run.folder.checkpoints / "checkpoint-1", is_trainable=True)
    plainly = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    sizes = {"per_device_train_batch_size": 9, "num_generations": 3, "max_completion_length": 6}
    config, tokenizer = (
        trl.GRPOConfig(str(tmp_path / "trl"), beta=kl, temperature=0.8, **plainly, **sizes),
        AutoTokenizer.from_pretrained(base),
    )
    rows = [{"prompt": tokenizer.decode(draft.prompt)} for draft in drafts]
    peer = trl.GRPOTrainer(model, scope["length"], config, datasets.Dataset.from_list(rows), processing_class=tokenizer)
    for name, weight in model.named_parameters():
        if ".ref." in name and "lora_B" in name:  # TRL has taken the adapter as it is now for the reference.
            weight.data.zero_()
    answers = [draft.ids + [draft.ending] * (draft.ending is not None) for draft in drafts]
    monkeypatch.setattr(peer, "_generate_single_turn", lambda *_, **__: (answers, None, None))
    peer.model.train()
    peer.current_gradient_accumulation_steps = 1
    (value := peer.compute_loss(model, peer._generate_and_score_completions(rows))).backward()

    assert losses_of(run)[1] == pytest.approx(value.item(), rel=1e-4)
    theirs = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    adapter, gradient = gradients[-1]
    assert_same_weights(adapter.named(gradient), peft.get_peft_model_state_dict(model, theirs), tolerance=1e-5)


def test_half_precision_takes_the_gpus_attention_and_begins_at_no_divergence(plan_rl, train, flash_kernel):
    run = train(plan_rl(train__precision="bf16", rl__kl=0.1))
    first, *_, last = (step.metrics["kl"] for step in read_history(run.folder.history))
    assert (state_of(run).takes_packs, bool(flash_kernel), first, last > 0) == (True, True, 0, True)
