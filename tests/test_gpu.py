"""`make test-gpu`. The references run on the CPU in fp32. Without `inline_jobs`, the ranks are real children."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from inference.test_batching import ALLOWANCES, PROMPTS, STOP, alone, as_numbers, text_of
from models.test_families import two_prompts
from peft import PeftModel

from regraft.evaluation.results import EvalFolder
from regraft.forward.attention import Bidirectional, Varlen, lay_out
from regraft.forward.packing import build_prefix_tree, side_by_side
from regraft.inference.scheduling import Scheduler
from regraft.inference.streaming import Sampling
from regraft.lora.lookup import LoadOptions
from regraft.objectives.preference.losses import kto_weights
from regraft.objectives.preference.store import PreferenceStore
from regraft.registry.lookup import locate
from regraft.runs.run import ensure_adapter, ensure_merged, ready_for_training
from regraft.runs.standalone_evaluation import evaluate_model
from regraft.training import launch, worker
from regraft.training.launch import TrainJob

from embedders import save_encoder, topic_rows
from families import FAMILIES, load_own_class, save_family
from forward.test_cuda_graphs import assert_graphs_give_the_gradients_of_single_rows
from forward.test_fused_mlp import assert_the_kernels_agree_with_autograd
from forward.test_packing import WIDTHS, assert_each_row_attends_alone, rows_with_prefixes
from forward.test_tree_attention import TREES, assert_the_kernels_attend_within_rows
from places import importing
from preferences import pair_rows, plain_preference_training, thumb_rows
from reference import (
    assert_matches_plain_training,
    dequantized,
    forget_after,
    losses_of,
    plain_training,
    state_of,
    textbook_loop,
)
from tiny import EXPERTS, save_base

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_rank_world")]

GPU = torch.device("cuda")


@pytest.fixture(scope="session", autouse=True)
def gpus():
    assert torch.cuda.device_count(), "There is no GPU, or these tests were not started by 'make test-gpu'."
    return torch.cuda.device_count()


def train(run):
    ready_for_training(run)
    launch.ensure_trained(run.train_job)
    ensure_adapter(run)
    return run


def scores_of(run, folder, dtype=None):
    model = locate(str(folder), LoadOptions(dtype) if dtype else LoadOptions())
    return EvalFolder(root=evaluate_model(model, run.config)).scores().metrics["candidate"]


def assert_merges_and_scores(run, rel=0.01):
    ensure_merged(run)
    exact, rounded = scores_of(run, run.folder.adapter, "fp32"), scores_of(run, run.folder.merged)
    assert rounded["loss"] == pytest.approx(exact["loss"], rel=rel)


def assert_follows_fp32(run, base=None):
    assert losses_of(run) == pytest.approx(plain_training(run, base)[1], rel=0.01)
    assert state_of(run).takes_packs, state_of(run).plain_because


@pytest.mark.parametrize("window", [None, 45])
def test_the_flash_kernel_gives_each_row_its_own_attention(window):
    tree = build_prefix_tree(rows_with_prefixes())
    assert_each_row_attends_alone(Varlen.of(tree), tree, (64, 64), window, torch.bfloat16, GPU, scale=0.1)


@pytest.mark.parametrize("is_encoder", [False, True])
@pytest.mark.parametrize("widths", [widths for widths, _ in WIDTHS.values()], ids=WIDTHS)
def test_heads_of_every_width(widths, is_encoder):
    tree = (side_by_side if is_encoder else build_prefix_tree)(rows_with_prefixes())
    layout = (Bidirectional.of if is_encoder else lay_out)(tree, GPU, torch.bfloat16)
    assert_each_row_attends_alone(layout, tree, widths, None, torch.bfloat16, GPU)


@pytest.mark.parametrize("sizes", [(1, 64, 4), (700, 1000, 16), (129, 576, 32)], ids=str)
def test_the_swiglu_kernels(sizes):
    assert_the_kernels_agree_with_autograd(*sizes, GPU, torch.bfloat16)


@pytest.mark.parametrize(
    ("width", "heads"), [(8, (6, 2)), (64, (8, 2)), (64, (2, 2)), (96, (2, 1)), (128, (7, 1)), (128, (2, 2))], ids=str
)
def test_the_kernels_for_attention_on_a_tree(width, heads):
    for tree in TREES.values():
        assert_the_kernels_attend_within_rows(tree, width, GPU, torch.bfloat16, heads)


def test_fp32_is_a_plain_loop(plan, inline_jobs):
    assert_matches_plain_training(train(plan(train__precision="fp32", train__ranks=1)))


@pytest.mark.parametrize("settings", [{}, {"train__compile": True}, {"train__zero": 3}], ids=str)
def test_bf16_follows_fp32_on_all_gpus_and_merges_and_scores(plan, gpus, settings):
    run = train(plan(train__precision="bf16", **settings))
    assert_follows_fp32(run)
    assert (state_of(run).ranks, state_of(run).compiled) == (gpus, "train__compile" in settings)
    assert state_of(run).cuda_graphs == ("train__zero" not in settings)
    assert_merges_and_scores(run)


def test_cuda_graphs_give_each_packs_own_gradient(base):
    assert_graphs_give_the_gradients_of_single_rows(base, GPU, torch.bfloat16, tolerance=0.05)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_follows_fp32_and_merges_and_scores(plan, inline_jobs, tmp_path, name):
    base = save_family(tmp_path / "base", name)
    settings = {"train__max_steps": 3, "train__ranks": 1, "evaluate__metrics": ["exact_match"]}
    run = train(plan(two_prompts(), model__base=base, data__eval=tmp_path / "eval.jsonl", **settings))
    plain = PeftModel.from_pretrained(load_own_class(base), run.folder.initial_adapter, is_trainable=True).eval()
    assert losses_of(run) == pytest.approx(textbook_loop(run, plain)[1], rel=0.02)
    assert state_of(run).fast_path, state_of(run).plain_because
    assert_merges_and_scores(run, rel=0.02)


def offloaded(*parts):
    return {"train__deepspeed": {"zero_optimization": {f"offload_{part}": {"device": "cpu"} for part in parts}}}


ENGINES = {
    "stage 0": {},
    "stage 1": {"train__zero": 1},
    "stage 2": {"train__zero": 2},
    "stage 3": {"train__zero": 3},
    "optimizer offloaded": offloaded("optimizer"),
    "all offloaded": offloaded("optimizer", "param"),
}
OPTIONS = {
    "checkpointing": {"train__activation_checkpointing": True, "train__micro_batch_tokens": 40},
    "DoRA": {"lora__dora": True},
    "LoRA+": {"lora__lr_ratio": 2, "train__zero": 2},
    "new tokens": {"model__new_tokens": ["even"]},
    "a whole head": {"lora__whole_modules": ["lm_head"]},
}


@pytest.mark.parametrize("settings", [*ENGINES.values(), *OPTIONS.values()], ids=[*ENGINES, *OPTIONS])
def test_an_adapter_follows_fp32_through_a_resume(plan, inline_jobs, settings):
    run = train(plan(train__save_every=3, **settings))
    forget_after(run, 3)
    assert state_of(train(run)).resumed_from_step == 3
    assert_follows_fp32(run)
    assert_merges_and_scores(run)


def test_pissa_starts_as_the_base(plan, inline_jobs):
    run = train(plan(lora__init="pissa"))
    assert losses_of(run)[0] == pytest.approx(plain_training(run)[1][0], rel=0.01)
    assert_merges_and_scores(run)


@pytest.mark.parametrize("settings", ENGINES.values(), ids=ENGINES)
def test_full_fine_tuning_follows_fp32_through_a_resume(plan, inline_jobs, base, settings):
    run = train(plan(lora__whole_modules="all", train__lr=0.003, train__save_every=3, **settings))
    forget_after(run, 3)
    assert state_of(train(run)).resumed_from_step == 3
    assert losses_of(run) == pytest.approx(textbook_loop(run, load_own_class(base))[1], rel=0.01)
    assert_merges_and_scores(run)


def test_a_mixture_of_experts_compiles_and_merges(plan, tmp_path):
    base = save_base(tmp_path / "base", "qwen3_moe", num_experts=4, **EXPERTS)
    run = train(plan(model__base=base, train__precision="bf16", train__compile=True))
    assert_follows_fp32(run)
    assert (state_of(run).compiled, ensure_merged(run)) == (True, False)


def test_an_embedder_follows_fp32_and_merges_and_scores(plan, inline_jobs, tmp_path):
    settings = {"embedding__temperature": 0.2, "train__ranks": 1, "model__base": save_encoder(tmp_path / "base")}
    run, exact = (train(plan(topic_rows(40), train__precision=precision, **settings)) for precision in ("bf16", "fp32"))
    assert (losses_of(run), state_of(run).takes_packs) == (pytest.approx(losses_of(exact), rel=0.02), True)
    ensure_merged(run)
    assert scores_of(run, run.folder.merged) == pytest.approx(scores_of(run, run.folder.adapter, "fp32"), abs=0.15)


def test_so_does_a_classifier(plan_classifier, inline_jobs):
    run, exact = (train(plan_classifier(train__precision=precision, train__ranks=1)) for precision in ("bf16", "fp32"))
    assert (losses_of(run), state_of(run).takes_packs) == (pytest.approx(losses_of(exact), abs=0.05), True)
    ensure_merged(run)
    assert scores_of(run, run.folder.merged) == pytest.approx(scores_of(run, run.folder.adapter, "fp32"), abs=0.05)


@pytest.mark.parametrize("compiled", [False, True])
def test_preferences_follow_fp32_and_merge_and_score(plan, inline_jobs, compiled):
    rows = [*pair_rows(20), *thumb_rows(24, start=50)]
    run = train(plan(rows, data__eval_fraction=0.2, train__ranks=1, train__compile=compiled, train__lr=0.003))
    store = PreferenceStore(run.data.folder)
    weights = kto_weights(*(store.lengths[~store.is_a_pair] > 0).sum(axis=0))
    assert losses_of(run) == pytest.approx(plain_preference_training(run, weights)[1], abs=0.02)
    assert (state_of(run).cuda_graphs, state_of(run).compiled) == (True, compiled)
    assert_merges_and_scores(run)


def test_the_servers_generator_gives_the_answers_of_plain_decoding_and_repeats_a_seed(base):
    scheduler = Scheduler(load_own_class(base).to(GPU), [STOP], as_numbers, [5, 6, 7, 8])
    seeded = Sampling(max_new_tokens=8, temperature=1, top_p=0.9, seed=1)
    samplings = [*(Sampling(max_new_tokens=n) for n in ALLOWANCES), seeded, seeded]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda *one: text_of(scheduler.stream(*one)), [*PROMPTS, [9], [9]], samplings))
    assert found[:6] == [as_numbers(alone(load_own_class(base), *one)) for one in zip(PROMPTS, ALLOWANCES, strict=True)]
    assert found[6] == found[7] != ""


def test_qlora_follows_fp32_on_the_rounded_base(plan, inline_jobs, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = save_base(tmp_path / "base", hidden_size=64)
    run = train(plan(model__base=base, model__quantization="nf4"))
    assert_follows_fp32(run, dequantized(base, tmp_path / "rounded"))
    assert not ensure_merged(run)


def train_beside_a_neighbour(job: TrainJob):
    """After step 3 of the first attempt, the GPU has no memory left to give."""
    gaps = []
    for event in worker.train_worker(job):
        yield event
        if getattr(event, "step", 0) == 3 and not job.resume_from:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(0.0)
            for size in (2**21, 2**9):  # The allocator still has the gaps in its large and its small segments.
                with suppress(torch.OutOfMemoryError):
                    while True:
                        gaps.append(torch.empty(size, dtype=torch.uint8, device=GPU))


def test_the_run_goes_on_after_the_gpu_ran_out_of_memory(plan, monkeypatch, caplog):
    monkeypatch.setattr(launch, "_TARGET", "test_gpu:train_beside_a_neighbour")
    monkeypatch.setenv("PYTHONPATH", importing(__file__)["PYTHONPATH"])
    rows = [{"prompt": f"{n}" + "#" * 900, "completion": "yes"} for n in range(30)]
    run = train(plan(rows, train__save_every=2, train__ranks=1))
    assert "ran out of memory, and goes on" in caplog.text
    assert state_of(run).resumed_from_step == 2
    assert_follows_fp32(run)
