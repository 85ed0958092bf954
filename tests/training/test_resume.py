import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from regraft import InputError, RegraftError
from regraft.models.metadata import METADATA_FILE
from regraft.runs.folder import list_checkpoints
from regraft.system import folders
from regraft.training.checkpoints import STATE, ensure_final_adapter, read_history

from reference import assert_same_weights, forget_after, plain_training, state_of, weights_of


@pytest.mark.parametrize(("zero", "precision"), [(0, "fp32"), (2, "fp32"), (1, "bf16")])
def test_schedule_order_and_dropout_go_on_exactly(plan, train, zero, precision):
    run = train(plan(lora__dropout=0.3, train__save_every=3, train__zero=zero, train__precision=precision))
    unbroken, tokens = weights_of(run.folder.adapter), state_of(run).tokens
    forget_after(run, 3)
    train(run)
    assert_same_weights(weights_of(run.folder.adapter), unbroken, tolerance=0)
    assert (state_of(run).resumed_from_step, state_of(run).tokens) == (3, tokens)
    assert [step.step for step in read_history(run.folder.history)] == [1, 2, 3, 4, 5, 6]


def test_a_checkpoint_resumes_on_another_number_of_ranks_and_another_stage(plan, train):
    common = {"train__save_every": 2, "model__new_tokens": "really"}
    run = train(plan(**common))
    for step, ranks, zero in [(2, 2, 3), (4, 1, 1), (2, 2, 2), (4, 3, 3), (4, 1, 0)]:
        forget_after(run, step)
        state = state_of(train(plan(train__ranks=ranks, train__zero=zero, **common)))
        assert (state.resumed_from_step, state.ranks, state.zero) == (step, ranks, zero)
        assert_same_weights(weights_of(run.folder.adapter), plain_training(run)[0])


def test_a_half_written_checkpoint_is_passed_over_with_the_reason(plan, train, caplog):
    run = train(plan(train__max_steps=12, train__save_every=1, train__keep_checkpoints=4))
    unbroken, folder = weights_of(run.folder.adapter), run.folder.checkpoints
    assert list(list_checkpoints(folder)) == [12, 11, 10, 9]
    shutil.copytree(folder / "checkpoint-12", folder / "tmp-checkpoint-99")
    forget_after(run, 11)
    os.truncate(folder / "checkpoint-11" / "optimizer.safetensors", 100)
    train(run)
    assert state_of(run).resumed_from_step == 10
    assert "Skipping checkpoint-11: optimizer.safetensors does not match its checksum" in caplog.text
    assert_same_weights(weights_of(run.folder.adapter), unbroken, tolerance=0)


def test_an_older_checkpoint_never_becomes_the_final_adapter(plan, train):
    run = train(plan(train__save_every=2))
    forget_after(run, 4)
    with pytest.raises(RegraftError, match="last step, 6, is missing or damaged"):
        ensure_final_adapter(run.folder.checkpoints, run.plan.steps, run.folder.adapter)


def test_sigterm_saves_the_step_in_progress(plan, train):
    run = plan()
    with pytest.raises(RegraftError, match="saved step 3"):
        train(run, on_step=lambda step: step.step == 2 and signal.raise_signal(signal.SIGTERM))
    assert state_of(train(run)).resumed_from_step == 3


def test_the_timer_saves_between_the_regular_steps(plan, train):
    assert list(list_checkpoints(train(plan(train__save_every_minutes=1e-9)).folder.checkpoints)) == [6, 5, 4]


def test_a_checkpoint_of_the_first_format_resumes(plan, train):
    run = train(plan(train__save_every=3))
    unbroken, checkpoint = weights_of(run.folder.adapter), run.folder.checkpoints / "checkpoint-3"
    forget_after(run, 3)
    later = {"quantization", "plain_because", "compiled", "micro_batch_tokens", "activation_checkpointing"}
    first = shutil.move(checkpoint, "first")
    for path in (Path(first, METADATA_FILE), Path(first, STATE)):
        kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in later}
        path.write_text(json.dumps(kept | {"format_version": 1}))
    Path(first, "manifest.json").unlink()
    folders.ensure(checkpoint, "first", lambda out: shutil.copytree(first, out, dirs_exist_ok=True))
    assert state_of(train(run)).resumed_from_step == 3
    assert_same_weights(weights_of(run.folder.adapter), unbroken, tolerance=0)


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept(plan, train):
    run = train(plan())
    manifest = run.folder.checkpoints / "checkpoint-6" / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(InputError, match="written by a newer regraft"):
        train(run)
    assert manifest.exists()


def test_damaged_later_checkpoints_do_not_push_out_the_ones_that_a_resumed_run_saves(plan, train):
    run = train(plan(train__save_every=1, train__keep_checkpoints=4))
    shutil.rmtree(run.folder.adapter)
    for step in (4, 5, 6):
        os.truncate(run.folder.checkpoints / f"checkpoint-{step}" / "optimizer.safetensors", 100)
    resumed, kept = plan(train__save_every=1, train__keep_checkpoints=2), {}
    train(resumed, on_step=lambda step: kept.update({step.step: list(list_checkpoints(run.folder.checkpoints))}))
    assert kept == {4: [4, 3], 5: [5, 4], 6: [6, 5]}


def test_an_intact_adapter_of_an_earlier_step_is_not_the_final_one(plan, train):
    run = train(plan(train__save_every=2))
    forget_after(run, 4)
    ensure_final_adapter(run.folder.checkpoints, 4, run.folder.adapter)
    assert not run.is_trained
    with pytest.raises(RegraftError, match="last step, 6, is missing or damaged"):
        ensure_final_adapter(run.folder.checkpoints, run.plan.steps, run.folder.adapter)


def test_the_seconds_of_a_resumed_run_are_those_of_all_its_steps(plan, train):
    run = train(plan(train__save_every=3))
    forget_after(run, 3)
    assert state_of(train(run)).seconds == pytest.approx(sum(step.seconds for step in read_history(run.folder.history)))
