"""Real DeepSpeed engines against a textbook loop."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_forward_hook

from regraft import InputError, RegraftError
from regraft.runs.folder import list_checkpoints
from regraft.training.checkpoints import read_history

from reference import (
    assert_matches_plain_training,
    assert_same_weights,
    plain_training,
    state_of,
    textbook_loop,
    weights_of,
    with_adapter,
)
from tiny import save_base

ONE_AND_NINE_LABELS = [{"prompt": "7" * 11, "completion": "77"}, {"prompt": "Q", "completion": "12345678"}]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train__zero": 1, "train__weight_decay": 0.1},
        {"train__zero": 2, "train__micro_batch_tokens": 24},
        {"train__fast_path": False, "train__micro_batch_tokens": 40, "train__max_grad_norm": 0.05},
        {
            "train__deepspeed": {
                "zero_optimization": {"offload_optimizer": {"device": "cpu"}},
                "bf16": {"enabled": "auto"},
            }
        },
        {"train__activation_checkpointing": True},
        {"train__ranks": 2, "train__zero": 0},
        {"train__ranks": 2, "train__zero": 2},
        # Five rows on two ranks, which run unequally many micro-batches.
        {"train__ranks": 2, "train__zero": 3, "model__new_tokens": "really", "train__micro_batch_tokens": 24},
        {"train__ranks": 3, "train__zero": 2, "model__new_tokens": "really"},  # the short batch leaves a rank idle
    ],
    ids=str,
)
def test_every_engine_setting_gives_the_weights_of_a_plain_loop(plan, train, settings):
    run = train(plan(**settings))
    assert_matches_plain_training(run)
    state = state_of(run)
    assert (state.ranks, state.takes_packs) == (settings.get("train__ranks", 1), settings.get("train__fast_path", True))
    assert state.tokens == run.data.summary.counts.train_tokens + read_history(run.folder.history)[-1].tokens


@pytest.mark.parametrize("settings", [{}, {"train__micro_batch_tokens": 12}, {"train__ranks": 2}], ids=str)
def test_rows_with_one_and_nine_labels_give_the_mean_over_tokens(plan, train, settings):
    run = plan(ONE_AND_NINE_LABELS, data__max_length=12, train__max_steps=2, **settings)
    assert run.data.summary.counts.label_tokens == 10
    assert_matches_plain_training(train(run))


def test_bf16_follows_fp32_and_keeps_fp32_weights(plan, train):
    computed_in = set()
    with register_module_forward_hook(lambda one, _, out: computed_in.add(out.dtype) if is_an_mlp(one) else None):
        run = train(plan(train__precision="bf16", train__zero=1))
    assert (state_of(run).takes_packs, computed_in) == (True, {torch.bfloat16})
    assert [step.loss for step in read_history(run.folder.history)] == pytest.approx(plain_training(run)[1], rel=0.01)
    assert all((tensor != tensor.bfloat16().float()).any() for tensor in weights_of(run.folder.adapter).values())


def is_an_mlp(module):
    return type(module).__name__ == "LlamaMLP"


def test_lora_dropout_drops_its_share_and_gives_the_weights_of_a_plain_loop_with_the_same_masks(plan, train):
    masks = []

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Dropout) and module.training:
            masks.append(output != 0)

    def repeat(module, inputs, output):
        """A pack leaves out the last token, from which nothing is predicted."""
        return output * torch.nn.functional.pad(next(waiting), (0, 0, 0, 1)) / 0.75

    with register_module_forward_hook(note):
        run = train(plan(lora__dropout=0.25, train__batch_size=1))
    assert torch.cat([mask.flatten() for mask in masks]).float().mean() == pytest.approx(0.75, abs=0.01)
    assert len({tuple(mask.flatten()[:64].tolist()) for mask in masks}) == len(masks) == 6 * 2 * 7  # steps and layers
    waiting, model = iter(masks), with_adapter(run.base.folder, run.folder.initial_adapter, is_trainable=True)
    for dropout in (module for module in model.modules() if isinstance(module, torch.nn.Dropout)):
        dropout.register_forward_hook(repeat)
    assert_same_weights(weights_of(run.folder.adapter), textbook_loop(run, model)[0])


@pytest.mark.parametrize("zero", [0, 2])
def test_a_non_finite_loss_stops_the_run_before_anything_is_saved(plan, train, tmp_path, zero):
    base = save_base(tmp_path / "broken")
    weights = load_file(base / "model.safetensors")
    weights["model.norm.weight"][0] = float("nan")
    save_file(weights, base / "model.safetensors")
    run = plan(model__base=base, train__zero=zero, train__save_every=1)
    with pytest.raises(RegraftError, match="step 1: the loss is not finite"):
        train(run)
    assert list_checkpoints(run.folder.checkpoints) == {}


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("linear", [0.5, 1, 0.775, 0.55, 0.325, 0.1]),
        ("cosine", [0.5, 1, 0.8682, 0.55, 0.2318, 0.1]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_the_rate_warms_up_and_then_follows_its_schedule(plan, schedule, expected):
    rates = plan(train__schedule=schedule, train__lr=1).plan
    assert [rates.lr_at(step) for step in range(1, 7)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("epochs", "steps"), [(1, 5), (1.5, 8), ("auto", 25)])
def test_epochs_count_the_short_batch(plan, epochs, steps):
    assert plan(train__max_steps=None, train__epochs=epochs).plan.steps == steps


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"zero_optimization": {"stage": 2}}, r"train.zero is 1, but train.deepspeed asks for stage 2"),
        ({"gradient_clipping": 5}, r"gradient_clipping is 5, .*train.max_grad_norm"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 1e-5}}}, r"optimizer.params.lr is 1e-05, .*train.lr"),
        ({"bfloat16": {"enabled": True}}, r"bfloat16.enabled is True, .*train.precision"),
        ({"zero_optimisation": {"stage": 1}}, r"Did you mean 'zero_optimization'"),
        ({"zero_optimization": {"stag": 1}}, r"DeepSpeed refuses 'stag'"),
        ({"communication_data_type": "fp3"}, r"DeepSpeed refuses it: .*communication_data_type"),
        ({"fp16": {"enabled": True}}, r"fp16.enabled is True, .*train.precision"),
    ],
)
def test_deepspeed_settings_may_not_contradict_the_config(plan, given, message):
    with pytest.raises(InputError, match=message):
        plan(train__zero=1, train__deepspeed=given)


def test_precision_left_on_auto_follows_the_deepspeed_settings(plan):
    assert plan(train__deepspeed={"bf16": {"enabled": True}}).plan.precision == "bf16"
