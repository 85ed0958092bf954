"""Training on images gives the numbers of the model's own forward pass on its processor's output."""

import json
import os
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from regraft.data.store import TokenStore
from regraft.errors import RegraftError
from regraft.evaluation.results import EvalFolder
from regraft.forward.packing import build_prefix_tree
from regraft.images import cache, features
from regraft.images.inputs import ImageInputs
from regraft.merge.jobs import MERGE_REPORT, MergeReport
from regraft.merge.merging import save_weights
from regraft.runs.run import ensure_merged
from regraft.system.folders import home
from regraft.training import task

from pictures import (
    FOUR_FAMILIES,
    MODELS,
    TEMPLATES,
    mixed_rows,
    own_answer,
    own_inputs,
    own_model,
    processor_of,
    question_rows,
    saved,
    summed_loss,
)
from reference import assert_same_weights, forget_after, losses_of, state_of, steps_of_adam, weights_of
from tiny import write_jsonl

WHOLE_BATCHES = {"train__batch_size": 10}


@pytest.fixture
def encodings(monkeypatch):
    """The keys of the images that went through an encoder's blocks."""
    keys, run = [], features.ImageEncoder._run

    def counted(self, key, processor):
        if not self._is_on_trial and self._blocks[0].forward is not features._unchanged:
            keys.append(key)
        return run(self, key, processor)

    monkeypatch.setattr(features.ImageEncoder, "_run", counted)
    return keys


def assert_follows_plain_transformers(run, rows, loss_of=None):
    """Each step has all the rows. The processor is the merged folder's, as a user would load it."""
    ensure_merged(run)
    processor, model = (
        processor_of(run.folder.merged),
        own_model(run.base.folder, run.folder.initial_adapter, is_trainable=True),
    )
    inputs = [own_inputs(processor, row, row.get("answer")) for row in rows]
    labels = sum(int((one["labels"] != -100).sum()) for one in inputs if "labels" in one)
    loss_of = loss_of or (lambda model, _: sum(summed_loss(model, one) for one in inputs) / labels)
    weights, losses, _ = steps_of_adam(run, model, lambda step: loss_of(model, processor))
    assert losses_of(run) == pytest.approx(losses, abs=2e-4)
    trained = weights_of(run.folder.adapter)
    unread = [
        name for name, weight in weights.items() if not weight.any()
    ]  # LLaVA leaves out its encoder's last block.
    assert all("vision_tower" in name and not trained.pop(name).any() for name in unread)
    weights = {name: weight for name, weight in weights.items() if name not in unread}
    assert_same_weights(trained, weights, tolerance=1e-4)
    return weights


@pytest.mark.parametrize("model_type", MODELS)
def test_each_family_trains_as_plain_transformers_does_with_the_cache_and_shared_prefixes(
    plan_images, train, model_type
):
    run = train(plan_images(rows := mixed_rows(), model_type, **TEMPLATES, **WHOLE_BATCHES))
    assert state_of(run).takes_packs == (model_type != "qwen3_5")  # Its recurrent layers take no packs.
    weights = assert_follows_plain_transformers(run, rows)
    assert all("language_model" in name or "text_model" in name for name in weights)
    assert MergeReport.load(run.folder.merged / MERGE_REPORT).with_an_image


@pytest.mark.parametrize("model_type", FOUR_FAMILIES)
@pytest.mark.parametrize(("caches", "shares"), [(False, False), (True, False), (False, True)])
def test_without_the_cache_or_shared_prefixes_it_is_the_same(
    plan_images, train, monkeypatch, encodings, model_type, caches, shares
):
    if not caches:
        monkeypatch.setenv(cache.CACHE_SIZE, "0")
        monkeypatch.setattr(cache, "_BYTES_IN_MEMORY", 0)
    run = train(plan_images(rows := mixed_rows(), model_type, train__fast_path=shares, **TEMPLATES, **WHOLE_BATCHES))
    assert (state_of(run).takes_packs, len(encodings) == 4) == (shares, caches)
    assert_follows_plain_transformers(run, rows)


@pytest.mark.parametrize(
    ("model_type", "parts"),
    [
        *((one, ["projector"]) for one in [*FOUR_FAMILIES, "qwen3_vl"]),
        *((one, ["projector", "encoder"]) for one in FOUR_FAMILIES),
        ("qwen2_5_vl", ["encoder"]),
    ],
    ids=str,
)
def test_the_projector_and_the_encoder_are_trained_on_request(plan_images, train, encodings, model_type, parts):
    run = train(plan_images(rows := mixed_rows(), model_type, lora__vision=parts, **TEMPLATES, **WHOLE_BATCHES))
    assert (len(encodings) == 4) == (parts == ["projector"])
    weights, start = assert_follows_plain_transformers(run, rows), weights_of(run.folder.initial_adapter)
    changed = [name for name, weight in weights.items() if not torch.equal(weight, start[name])]
    of_towers = [name for name in changed if "language_model" not in name and "text_model" not in name]
    is_of_the_projector = {any(word in name for word in ("projector", "connector", "merger")) for name in of_towers}
    assert is_of_the_projector == {part == "projector" for part in parts}


def test_named_targets_and_layers_choose_only_in_the_language_model(plan_images, train):
    settings = {"lora__vision": "projector", "lora__targets": ["q_proj"], "train__max_steps": 1, **TEMPLATES}
    for layers, count in ((None, 2), ("1", 1)):
        names = weights_of(train(plan_images(question_rows(2), lora__layers=layers, **settings)).folder.adapter)
        assert sorted(name.split(".")[3] for name in names if "lora_A" in name) == [
            "connector",
            *["text_model"] * count,
        ]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2_5_vl", {"train__zero": 3, "lora__vision": ["projector"]}),
        ("gemma3", {"train__zero": 3}),
        ("idefics3", {"train__zero": 3, "lora__whole_modules": "all"}),
    ],
    ids=str,
)
def test_two_processes_with_other_images_each_give_the_same_adapter(plan_images, train, model_type, settings):
    sizes = {"train__ranks": 2, "train__micro_batch_tokens": 64}
    run = train(plan_images(rows := mixed_rows(), model_type, **sizes, **settings, **TEMPLATES, **WHOLE_BATCHES))
    assert (state_of(run).ranks, state_of(run).zero) == (2, 3)
    assert_follows_plain_transformers(run, rows)


def test_preferences_on_images_follow_plain_dpo(plan_images, train):
    rows = [
        {"image": saved(n), "question": "which?", "chosen": f"yes {n % 2}", "rejected": f"no {n}"} for n in range(4)
    ]
    run = train(plan_images(rows, "qwen2_5_vl", data__max_length=64))
    assert (run.task, run.data.summary.counts.truncated_rows) == ("preference", 0)
    reference = own_model(run.base.folder)

    def lead(model, processor, row):
        good, bad = (summed_loss(model, own_inputs(processor, row, row[side])) for side in ("chosen", "rejected"))
        return bad - good

    def dpo(model, processor):
        gains = [lead(model, processor, row) - lead(reference, processor, row).detach() for row in rows]
        return -torch.nn.functional.logsigmoid(0.1 * torch.stack(gains)).mean()

    assert_follows_plain_transformers(run, rows, dpo)


def test_reinforcement_learning_samples_from_prompts_with_images(plan_images, finish, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def short(completions, **_):\n    return [-len(str(one)) for one in completions]"
    )
    rows = [{"image": saved(n), "prompt": "describe", "completion": "red"} for n in range(20)]
    sampling = {
        "rl__rewards": ["rewards.py:short", "anls"],
        "rl__group_size": 3,
        "rl__max_new_tokens": 4,
        "data__eval_fraction": 0.3,
    }
    finish(run := plan_images(rows, "gemma3", **sampling, lora__vision=["projector"]))
    assert any(weight.any() for name, weight in weights_of(run.folder.adapter).items() if "lora_B" in name)
    outcomes = EvalFolder(root=run.folder.eval).outcomes("candidate")
    assert len({one.prompt for one in outcomes}) == len(outcomes) > 1


def test_a_resumed_run_ends_with_the_same_weights_although_its_cache_is_damaged(plan_images, train):
    run = train(plan_images(question_rows(4), train__max_steps=4, train__save_every=2))
    unbroken = weights_of(run.folder.adapter)
    forget_after(run, 2)
    for path in home("cache", "image_features").iterdir():
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert state_of(train(run)).resumed_from_step == 2
    assert_same_weights(weights_of(run.folder.adapter), unbroken, tolerance=0)


def test_each_image_is_encoded_once_for_all_epochs_models_and_nights(plan_images, finish, encodings, tmp_path):
    settings = {"data__eval": write_jsonl(tmp_path / "test.jsonl", question_rows(2, start=20)), "train__max_steps": 6}
    finish(plan_images(question_rows(3), **settings))
    assert len(encodings) == len(set(encodings)) == 5
    finish(plan_images(question_rows(4), **settings))
    assert len(encodings) == 6
    finish(plan_images(question_rows(4), data__image_size=16, lora__vision=["projector"], **settings))
    assert len(encodings) == 6 + 4 + 2  # The base's are known, but the candidate has another projector.


def test_the_cache_keeps_to_its_size_and_to_what_a_run_has_used(monkeypatch, caplog):
    monkeypatch.setenv(cache.CACHE_SIZE, "0.0000125")  # three entries
    monkeypatch.setattr(cache, "_BYTES_IN_MEMORY", 0)

    def computed_in_two_epochs(names):
        compute, kept = mock.Mock(return_value=[torch.ones(1000)]), cache.FeatureCache()
        for name in 2 * names:
            kept.get(name, compute, may_store=True)
        assert sum(path.stat().st_size for path in home("cache", "image_features").iterdir()) <= 12_500
        return compute.call_count

    assert computed_in_two_epochs(list("abcde")) == 5 + 2
    assert "The cache of encoded images is full" in caplog.text
    for path in home("cache", "image_features").iterdir():
        os.utime(path, (1, 1))
    assert computed_in_two_epochs(list("xyz")) == 3


def test_questions_about_an_image_meet_in_a_step_and_share_its_tokens(plan_images):
    run = plan_images(question_rows(40, questions=8), train__batch_size=16)
    order = run.plan.batch_order(store := TokenStore(run.data.folder))
    epochs = [[order.positions(step) for step in range(first, first + 20)] for first in (1, 21)]
    assert epochs[0] != epochs[1]
    for batches in epochs:
        assert sorted(at for batch in batches for at in batch) == list(range(320))
        for batch in batches:
            tree, images = build_prefix_tree([store[at].input_ids for at in batch]), {at // 8 for at in batch}
            assert 2 <= len(images) <= 4
            assert (tree.input_ids < 0).sum() == 4 * len(images)


@pytest.mark.parametrize("model_type", [*FOUR_FAMILIES, "qwen3_vl", "qwen3_5"])
def test_evaluation_and_predict_give_plain_transformers_answers(plan_images, finish, regraft, tmp_path, model_type):
    rows = mixed_rows()
    settings = {"data__eval": write_jsonl(tmp_path / "test.jsonl", rows), "evaluate__max_new_tokens": 7, **TEMPLATES}
    finish(run := plan_images(rows, model_type, **settings))
    model, processor = own_model(run.folder.merged), processor_of(run.folder.merged)
    expected = [own_answer(model, processor, row, 7) for row in rows]
    assert len(set(expected)) > 2
    outcomes = EvalFolder(root=run.folder.eval).outcomes("candidate")
    assert [one.prediction for one in outcomes] == expected
    losses = [summed_loss(model, own_inputs(processor, row, row["answer"])) for row in rows]
    assert [one.loss_sum for one in outcomes] == pytest.approx([one.item() for one in losses], abs=1e-3)
    expected = [one.removeprefix(" " * (model_type in ("idefics3", "llava"))) for one in expected]
    found = regraft("predict", run.folder.merged, "--file", "test.jsonl", "--max-new-tokens=7")["predictions"]
    assert [(one["input"], one["prediction"]) for one in found] == list(zip(rows, expected, strict=True))
    images = [f"--image={path}" for path in rows[6]["image"]]
    (one,) = regraft("predict", run.folder.adapter, "which?", *images, "--max-new-tokens=7")["predictions"]
    assert one["prediction"] == expected[6]


@pytest.mark.parametrize(("model_type", "fault"), [("qwen2_5_vl", "_shifts"), ("idefics3", "_features")])
def test_the_start_up_check_finds_images_that_reach_the_model_wrongly(
    plan_images, train, monkeypatch, model_type, fault
):
    own = getattr(ImageInputs, fault)
    monkeypatch.setattr(ImageInputs, fault, lambda *given: own(*given) * 0)
    with pytest.raises(RegraftError, match=r"cannot give images to this model as transformers does.*logits are off"):
        train(plan_images(question_rows(2), model_type))


def test_packs_that_lose_gemmas_attention_within_an_image_are_not_used(plan_images, train, monkeypatch):
    monkeypatch.setattr("regraft.forward.packs.WholeImages.of", lambda tree, causal: causal)
    run = train(plan_images(rows := mixed_rows(), "gemma3", **TEMPLATES, **WHOLE_BATCHES))
    assert "with an image its logits are off" in state_of(run).padded_because
    assert_follows_plain_transformers(run, rows)


def test_a_merge_that_loses_the_projectors_update_is_refused(plan_images, train, monkeypatch):
    run = train(plan_images(question_rows(2), lora__vision=["projector"]))

    def losing_it(model, out):
        model.model.connector.load_state_dict(own_model(run.base.folder).model.connector.state_dict())
        save_weights(model, out)

    monkeypatch.setattr("regraft.merge.merging.save_weights", losing_it)
    with pytest.raises(RegraftError, match="merge does not behave like the adapter"):
        ensure_merged(run)


def test_only_a_model_with_images_needs_the_newest_format(plan_images, train):
    adapter = train(plan_images(question_rows(2), train__max_steps=1)).folder.adapter
    assert json.loads((adapter / "regraft.json").read_text())["format_version"] == 6


def test_the_reference_of_preferences_is_computed_again_for_another_size(plan_images, train):
    rows = [{"image": saved(n), "prompt": "which?", "chosen": "yes", "rejected": "no"} for n in range(3)]
    first = train(plan_images(rows, train__max_steps=1))
    smaller = first.data.summary.prompt_format.vision.model_copy(update={"longest_side": 8})
    summary = first.data.summary.model_copy(
        update={"prompt_format": first.data.summary.prompt_format.model_copy(update={"vision": smaller})}
    )
    second = first.model_copy(update={"data": first.data.model_copy(update={"summary": summary})})
    assert losses_of(first) + losses_of(train(second)) == pytest.approx([0.693147] * 2, abs=1e-5)


@pytest.mark.parametrize(("model_type", "compiler"), [("gemma3", "dynamo_alone"), ("qwen3_vl", "tracing_compiler")])
def test_the_gpus_path_in_bf16_gives_nearly_the_same_losses(
    plan_images, train, flash_kernel, fresh_compiler, request, monkeypatch, model_type, compiler
):
    def counting_graphs(test, check=task.compiled_fallback_reason):
        reason = check(test)
        checked_graphs.append(counters["stats"]["unique_graphs"])
        return reason

    checked_graphs = []
    monkeypatch.setattr(task, "compiled_fallback_reason", counting_graphs)
    request.getfixturevalue(compiler)
    settings = {"lora__vision": ["projector"], **TEMPLATES, **WHOLE_BATCHES}
    exact = train(plan_images(mixed_rows(), model_type, **settings))
    run = train(plan_images(mixed_rows(), model_type, train__precision="bf16", train__compile=True, **settings))
    assert (state_of(run).compiled, state_of(run).cuda_graphs) == (True, False)
    assert losses_of(run) == pytest.approx(losses_of(exact), abs=0.05)
    assert checked_graphs == [counters["stats"]["unique_graphs"]]  # Training ran none that the check had not.
    assert not ensure_merged(run)


def test_a_base_in_4_bits_trains_on_images_and_merges(plan_images, train):
    run = train(plan_images(mixed_rows(), "llava", model__quantization="nf4", **TEMPLATES, **WHOLE_BATCHES))
    assert losses_of(run)[-1] < losses_of(run)[0]
    assert not ensure_merged(run)
