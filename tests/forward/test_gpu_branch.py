"""What a GPU runs, on a CPU: torch's variable-length attention, bf16 and compiled blocks, against the plain path."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters

from regraft.evaluation.results import EvalFolder
from regraft.forward import attention
from regraft.lora.lookup import LoadOptions
from regraft.registry.lookup import locate
from regraft.runs.standalone_evaluation import evaluate_model
from regraft.training.checkpoints import read_history

from embedders import save_encoder, topic_rows
from reference import state_of, weights_of
from test_architectures import rows_with_two_prompts
from tiny import DEEPSEEK, EXPERTS, save_base

pytestmark = pytest.mark.usefixtures("fresh_compiler")

BF16 = {"train__precision": "bf16", "train__max_steps": 6}
ATTENTION_ONLY = {"lora__targets": "q_proj,v_proj"}
GEMMA_4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 0,
}


def update_of(run):
    start, end = weights_of(run.folder.initial_adapter), weights_of(run.folder.adapter)
    return torch.cat([(end[name] - start[name]).flatten() for name in sorted(end)])


@pytest.fixture
def assert_follows_the_plain_path(train, flash_kernel):
    def compare(plan, compiled, tolerance=0.1, **settings):
        """Returns the run that took the fast path in bf16."""
        exact = train(plan(**settings | BF16 | {"train__precision": "fp32", "train__fast_path": False}))
        assert not flash_kernel
        run = train(plan(**settings | BF16, train__compile=compiled))
        assert (state_of(run).takes_packs, state_of(run).compiled) == (True, compiled), state_of(run).plain_because
        assert flash_kernel
        found, wanted = ([step.loss for step in read_history(one.folder.history)] for one in (run, exact))
        assert found == pytest.approx(wanted, rel=tolerance / 10)
        assert (update_of(run) - update_of(exact)).norm() < tolerance * update_of(exact).norm()
        return run

    return compare


def test_a_decoder_compiles_once_for_every_block_and_length(plan, tmp_path, assert_follows_the_plain_path):
    base = save_base(tmp_path / "base", "qwen3")
    with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):  # It would build and load a trial program first.
        run = assert_follows_the_plain_path(partial(plan, rows_with_two_prompts()), compiled=True, model__base=base)
    assert counters["stats"]["unique_graphs"] == 2  # a block, and the loss
    assert any((run.setup.compile_cache / "fxgraph").iterdir())


@pytest.mark.parametrize("compiled", [False, True])
def test_an_encoder(plan_embedder, tmp_path, tracing_compiler, assert_follows_the_plain_path, compiled):
    settings = {"model__base": save_encoder(tmp_path / "base"), "embedding__temperature": 0.2}
    assert_follows_the_plain_path(partial(plan_embedder, topic_rows(20)), compiled, **settings)
    assert counters["stats"]["unique_graphs"] == compiled


@pytest.mark.parametrize("targets", [{}, ATTENTION_ONLY], ids=["LoRA on the experts", "LoRA on attention"])
def test_a_mixture_of_experts(plan, tmp_path, request, assert_follows_the_plain_path, targets):
    request.getfixturevalue("dynamo_alone" if targets else "tracing_compiler")
    base = save_base(tmp_path / "base", "qwen3_moe", num_experts=4, **EXPERTS)
    plan = partial(plan, rows_with_two_prompts(), model__base=base, **targets)
    run = assert_follows_the_plain_path(plan, compiled=True, tolerance=0.2)  # Rounding changes a few choices.
    assert any(".experts." in name for name in weights_of(run.folder.adapter)) == (not targets)
    assert counters["stats"]["unique_graphs"] == 2


def test_heads_that_are_too_wide_for_the_kernel_stay_on_the_fast_path(plan, tmp_path, assert_follows_the_plain_path):
    base = save_base(tmp_path / "base", "gemma4_text", initializer_range=0.02, **GEMMA_4)
    # Gemma 4 leaves the scale of its scores to these weights. At 1 a random model's attention is too sharp for bf16.
    weights = {
        name: one / 16 if "q_norm" in name else one for name, one in load_file(base / "model.safetensors").items()
    }
    save_file(weights, base / "model.safetensors")
    assert_follows_the_plain_path(partial(plan, rows_with_two_prompts()), compiled=False, model__base=base)


def test_so_do_values_that_are_narrower_than_the_queries(plan, tmp_path, assert_follows_the_plain_path):
    base = save_base(tmp_path / "base", "deepseek_v3", initializer_range=0.02, **DEEPSEEK)
    plan = partial(plan, rows_with_two_prompts(), model__base=base)
    assert_follows_the_plain_path(plan, compiled=False, tolerance=0.2)


def test_a_kernel_that_aligns_the_rows_wrongly_is_not_used(plan, train, flash_kernel, monkeypatch):
    def aligned_at_the_start(query, key, value, starts, *rest, attend=attention.attend, **options):
        return attend(query, key[: len(query)], value[: len(query)], (starts[0], starts[0]), *rest, **options)

    monkeypatch.setattr(attention, "attend", aligned_at_the_start)
    assert "on packed rows its loss is off" in state_of(train(plan(rows_with_two_prompts(), **BF16))).plain_because


def test_scoring_gives_the_plain_paths_losses_and_answers(plan, train, colours, flash_kernel, monkeypatch):
    run = train(plan(**colours(train__precision="bf16")))
    model = locate(str(run.folder.adapter), LoadOptions())

    def scores(home):
        monkeypatch.setenv("REGRAFT_HOME", home)
        flash_kernel.clear()
        folder = evaluate_model(model, run.config)
        return EvalFolder(root=folder).scores().metrics["candidate"], bool(flash_kernel)

    packed, packed_by_flash = scores("packed")
    monkeypatch.setattr("regraft.inference.generation.packing_fallback_reason", lambda *_: "it is the reference")
    plain, plain_by_flash = scores("plain")
    assert (packed_by_flash, plain_by_flash) == (True, False)
    assert packed["exact_match"] == plain["exact_match"] == 1
    assert packed["loss"] == pytest.approx(plain["loss"], rel=0.02)
