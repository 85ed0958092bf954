"""The losses against TRL's and against a textbook loop, and the reference model's cached log-probabilities."""

import importlib
from unittest import mock

import datasets
import peft
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft.objectives.preference import losses, worker
from regraft.objectives.preference.store import MISMATCHED, PreferenceStore
from regraft.runs.run import ensure_merged, ready_for_training
from regraft.training.checkpoints import read_history
from regraft.training.deepspeed import FlatAdapter

from preferences import pair_rows, plain_preference_training, thumb_rows
from reference import (
    assert_same_weights,
    forget_after,
    losses_of,
    random_adapter,
    state_of,
    weights_of,
    with_adapter,
)
from tiny import byte_tokenizer, save_base

MIXED = [*pair_rows(10), *thumb_rows(12, start=50)]
WHOLE = {"data__eval_fraction": 0}


def assert_follows_a_textbook_loop(run, kto_weights=(1, 1)):
    weights, step_losses, norms = plain_preference_training(run, kto_weights)
    assert losses_of(run) == pytest.approx(step_losses, rel=1e-4)
    assert [step.grad_norm for step in read_history(run.folder.history)] == pytest.approx(norms, rel=1e-3)
    assert_same_weights(weights_of(run.folder.adapter), weights, tolerance=1e-4)


@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        ("dpo", {"preference__sft_weight": 0.5, "train__micro_batch_tokens": 64}),
        ("ipo", {"train__fast_path": False}),
        ("simpo", {"preference__beta": 2, "preference__margin": 1, "train__zero": 3}),
        ("orpo", {"train__activation_checkpointing": True}),
        ("kto", {"train__micro_batch_tokens": 64}),
    ],
    ids=str,
)
def test_each_loss_follows_a_textbook_loop_with_a_second_model(plan, train, loss, settings):
    run = train(plan(pair_rows(22), preference__loss=loss, train__max_steps=4, **WHOLE, **settings))
    assert state_of(run).takes_packs == ("train__fast_path" not in settings)
    assert_follows_a_textbook_loop(run)


def test_a_trained_head_gets_its_gradient(plan, train, monkeypatch):
    monkeypatch.setattr("regraft.forward.losses.CHUNK", 7)
    assert_follows_a_textbook_loop(train(plan(pair_rows(22), lora__whole_modules=["lm_head"], train__max_steps=3)))


def test_thumbs_go_by_kto_beside_pairs_and_the_rarer_kind_counts_for_more(plan, train, monkeypatch):
    monkeypatch.setattr("regraft.forward.losses.CHUNK", 7)
    run = train(plan(MIXED, preference__sft_weight=3, **WHOLE))
    assert (
        "12 rows have one answer and a thumb, so they are trained by KTO and not by dpo"
        in run.data.summary.warnings[-1]
    )
    assert_follows_a_textbook_loop(run, kto_weights=(2, 1))
    first, *_, last = (step.metrics for step in read_history(run.folder.history))
    assert (first["reward_good"], first["kl"]) == pytest.approx((0, 0), abs=1e-4)
    assert last["kl"] > 0.1


@pytest.mark.parametrize(
    ("good", "bad", "weights"), [(10, 10, (1, 1)), (12, 10, (1, 1)), (5, 10, (2, 1)), (40, 10, (1, 3)), (0, 4, (1, 1))]
)
def test_the_good_answers_weigh_from_as_much_as_the_bad_to_a_third_more(good, bad, weights):
    assert losses.kto_weights(good, bad) == pytest.approx(weights)


@pytest.mark.parametrize("zero", [0, 3])
def test_two_processes_give_the_same_adapter_although_one_is_sometimes_idle(plan, train, zero):
    """The last batch of an epoch has one row."""
    run = train(plan(MIXED[:16], train__ranks=2, train__zero=zero, train__micro_batch_tokens=64, **WHOLE))
    assert state_of(run).ranks == 2
    assert_follows_a_textbook_loop(run, kto_weights=(2, 1))


def test_a_resumed_run_ends_with_the_same_weights_and_merges(plan, train):
    run = train(plan(MIXED, train__save_every=3, lora__dropout=0.2))
    unbroken = weights_of(run.folder.adapter)
    forget_after(run, 3)
    assert state_of(train(run)).resumed_from_step == 3
    assert_same_weights(weights_of(run.folder.adapter), unbroken, tolerance=0)
    assert not ensure_merged(run)


def test_the_reference_of_a_continued_adapter_is_that_adapter(plan, train, base, tmp_path):
    parent = random_adapter(base, tmp_path / "parent", lora_alpha=8)
    ready_for_training(plan(pair_rows(22)))  # The base's log-probabilities are in the cache.
    run = train(plan(pair_rows(22), lora__continue_from=parent, train__max_steps=3))
    assert losses_of(run)[0] == pytest.approx(0.6931, abs=1e-4)
    assert_follows_a_textbook_loop(run)


def test_a_later_night_computes_the_reference_only_for_new_answers(plan, train, monkeypatch):
    monkeypatch.setattr(worker, "row_losses", spy := mock.Mock(wraps=worker.row_losses))

    def computed_for(rows, **settings):
        spy.reset_mock()
        ready_for_training(run := plan(rows, train__max_steps=2, **WHOLE, **settings))
        return run, sum(len(call.args[1]) for call in spy.call_args_list)

    assert computed_for(pair_rows(20), preference__loss="simpo")[1] == 0
    assert computed_for(pair_rows(20))[1] == 40
    assert computed_for(pair_rows(20), preference__beta=0.3, seed=1, lora__rank=2)[1] == 0
    run, count = computed_for(pair_rows(20, start=3))
    assert count == 6
    assert_follows_a_textbook_loop(train(run))


def test_a_mismatched_sequence_is_a_rows_prompt_with_another_rows_answer(plan):
    rows = [{"prompt": f"{'q' * n}?", "completion": "answer"[:n], "label": n % 2} for n in range(1, 7)]
    run = plan(rows, task="preference", **WHOLE)
    store, decode = PreferenceStore(run.data.folder), AutoTokenizer.from_pretrained(run.base.folder).decode
    for row in range(6):
        own, mixed = store.sequence(row, 0) or store.sequence(row, 1), store.sequence(row, MISMATCHED)
        start = own.labels.count(-100)
        assert (mixed.input_ids[:start], mixed.labels[start:]) == (own.input_ids[:start], mixed.input_ids[start:])
        assert mixed.input_ids != own.input_ids
        assert "answer".startswith(decode(mixed.input_ids[start:], skip_special_tokens=True).strip())


PEERS = {
    "dpo": ("trl", "DPO", {}),
    "ipo": ("trl", "DPO", {"loss_type": "ipo"}),
    "simpo": ("trl.experimental.cpo", "CPO", {"loss_type": "simpo", "cpo_alpha": 0}),
}


@pytest.mark.slow
@pytest.mark.parametrize("loss", PEERS)
def test_the_value_and_the_gradient_are_those_of_trl(plan, train, tmp_path, monkeypatch, loss):
    """At the second step, where the model has left the reference. TRL's ORPO and KTO differ on purpose."""
    base, rows = save_base(tmp_path / "base", tokenizer=byte_tokenizer(None)), pair_rows(5)
    gradients, take = [], FlatAdapter.take_gradient
    monkeypatch.setattr(
        FlatAdapter, "take_gradient", lambda own: gradients.append((own, take(own))) or gradients[-1][1].clone()
    )
    run = train(plan(rows, model__base=base, preference__loss=loss, train__max_steps=2, train__save_every=1, **WHOLE))
    model = with_adapter(base, run.folder.checkpoints / "checkpoint-1", is_trainable=True)

    module, name, options = PEERS[loss]
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    config, trainer = (getattr(importlib.import_module(module), name + kind) for kind in ("Config", "Trainer"))
    plainly = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    settings = config(str(tmp_path / "trl"), per_device_train_batch_size=5, **plainly, **options)
    more = {"ref_model": AutoModelForCausalLM.from_pretrained(base)} if name == "DPO" else {}
    data, tokenizer = datasets.Dataset.from_list(rows), AutoTokenizer.from_pretrained(base)
    peer = trainer(model, args=settings, train_dataset=data, processing_class=tokenizer, **more)
    (value := peer.compute_loss(model, next(iter(peer.get_train_dataloader())))).backward()

    assert losses_of(run)[1] == pytest.approx(value.item(), rel=1e-5)
    theirs = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    adapter, gradient = gradients[-1]
    assert_same_weights(adapter.named(gradient), peft.get_peft_model_state_dict(model, theirs), tolerance=1e-5)
