"""At stages 2 and 3 DeepSpeed has the model's own parameters. The numbers stay those of a textbook loop."""

import pytest
from transformers import AutoModelForCausalLM

from regraft.lora.files import PREFIX
from regraft.runs.run import ensure_merged
from regraft.search.memory_estimate import forecast_memory
from regraft.training.checkpoints import read_history
from regraft.training.trainable_model import choose_zero_stage

from reference import assert_same_weights, forget_after, state_of, textbook_loop, weights_of
from tiny import save_base

FULL = {"lora__whole_modules": "all", "train__lr": 0.003, "train__save_every": 2}


def assert_is_the_textbook_loops(run):
    model = AutoModelForCausalLM.from_pretrained(run.base.folder).eval()
    _, losses, norms = textbook_loop(run, model)
    history = read_history(run.folder.history)
    assert [step.loss for step in history] == pytest.approx(losses, rel=1e-5)
    assert [step.grad_norm for step in history] == pytest.approx(norms, rel=1e-4)
    expected = {PREFIX + name: tensor for name, tensor in model.state_dict().items()}
    assert_same_weights(weights_of(run.folder.adapter), expected, tolerance=5e-5)


@pytest.mark.parametrize("zero", [2, 3])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"tie_word_embeddings": True}), ("mixtral", {"num_local_experts": 4}), ("mamba", {})],
    ids=["tied", "experts", "padded"],
)
def test_several_micro_batches_with_weight_decay(plan, train, tmp_path, family, settings, zero):
    base, small = save_base(tmp_path / family, family, **settings), {"train__micro_batch_tokens": 40}
    run = train(plan(model__base=base, train__zero=zero, train__weight_decay=0.1, **small, **FULL))
    assert state_of(run).fast_path
    assert_is_the_textbook_loops(run)


def test_processes_with_unequal_shares_resume_each_others_checkpoints(plan, train, tmp_path):
    common = {"model__base": save_base(tmp_path / "tied", tie_word_embeddings=True), "train__micro_batch_tokens": 20}
    run = train(plan(train__ranks=3, train__zero=3, **common, **FULL))
    assert_is_the_textbook_loops(run)
    for step, ranks, zero in [(2, 2, 2), (4, 1, 0), (4, 1, 3)]:
        forget_after(run, step)
        assert state_of(train(plan(train__ranks=ranks, train__zero=zero, **common, **FULL))).resumed_from_step == step
        assert_is_the_textbook_loops(run)
    ensure_merged(run)


@pytest.mark.parametrize("zero", [2, 3])
def test_bf16_keeps_fp32_weights_through_a_resume(plan, train, zero):
    run = train(plan(train__precision="bf16", train__zero=zero, **FULL))
    unbroken = weights_of(run.folder.adapter)
    assert all((tensor != tensor.bfloat16()).any() for tensor in unbroken.values())
    assert state_of(run).final_loss == pytest.approx(state_of(train(plan(**FULL))).final_loss, rel=0.01)
    forget_after(run, 2)
    assert_same_weights(weights_of(train(run).folder.adapter), unbroken, tolerance=0)


@pytest.mark.parametrize("objective", ["plan_embedder", "plan_classifier"])
def test_other_objectives_get_the_weights_of_the_flat_engine(request, train, objective):
    planned = request.getfixturevalue(objective)
    run = train(planned(**FULL))
    flat = weights_of(last := run.folder.checkpoints / "checkpoint-6")
    forget_after(run, 0)
    train(planned(train__ranks=2, train__zero=2, train__micro_batch_tokens=20, **FULL))
    trained = {name: tensor for name, tensor in flat.items() if tensor.any()}
    assert_same_weights({name: weights_of(last)[name] for name in trained}, trained, tolerance=2e-4)


def test_the_forecast_falls_with_the_processes(plan, tmp_path, monkeypatch):
    monkeypatch.setattr("regraft.search.memory_estimate._PROCESS", 0)
    monkeypatch.setattr("regraft.search.memory_estimate._LIBRARY_CACHES", {"cpu": 0})
    base = save_base(tmp_path / "deep", hidden_size=256, intermediate_size=512, num_hidden_layers=16)
    runs = (plan(model__base=base, train__ranks=ranks, train__zero=3, **FULL) for ranks in (1, 4))
    one, four = (forecast_memory(run).needed for run in runs)
    assert 0.25 < four / one < 0.35


@pytest.mark.parametrize(
    ("billions", "gpus", "zero", "offloads"),
    [(1, 2, 2, []), (7, 4, 3, []), (7, 2, 3, ["offload_optimizer"]), (3, 1, 3, ["offload_optimizer"])],
)
def test_auto_counts_the_optimizer_on_cards_of_48_gb(plan, billions, gpus, zero, offloads):
    setup = choose_zero_stage(plan(train__ranks=gpus, **FULL).setup, 2e9 * billions, 48e9, "cuda", 16e9 * billions)
    assert (setup.zero, [key for key in setup.deepspeed["zero_optimization"] if key != "stage"]) == (zero, offloads)


def test_the_optimizer_can_be_offloaded(plan, train):
    offloading = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}
    assert_is_the_textbook_loops(train(plan(train__deepspeed=offloading, train__micro_batch_tokens=40, **FULL)))
