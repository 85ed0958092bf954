"""`make test-gpu`. The ranks are real children, and the references run on the CPU in fp32."""

import shutil

import pytest
import torch

from regraft.evaluation.results import EvalFolder
from regraft.forward.attention import Bidirectional, Varlen, lay_out
from regraft.forward.packing import build_prefix_tree, side_by_side
from regraft.lora.jobs import ensure_initial_adapter
from regraft.lora.lookup import LoadOptions
from regraft.registry.lookup import locate
from regraft.runs.folder import list_checkpoints
from regraft.runs.run import ensure_merged
from regraft.runs.standalone_evaluation import evaluate_model
from regraft.training import launch, worker
from regraft.training.checkpoints import ensure_final_adapter, read_history
from regraft.training.launch import TrainJob

from embedders import save_encoder, topic_rows
from forward.test_packing import WIDTHS, assert_each_row_attends_alone, rows_with_prefixes
from places import importing
from reference import assert_matches_plain_training, dequantized, plain_training, state_of
from tiny import EXPERTS, save_base

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda")


@pytest.fixture(autouse=True)
def gpus():
    assert torch.cuda.device_count(), "There is no GPU, or these tests were not started by 'make test-gpu'."
    return torch.cuda.device_count()


def train(run):
    ensure_initial_adapter(run.adapter_job)
    launch.ensure_trained(run.train_job)
    ensure_final_adapter(run.folder.checkpoints, run.plan.steps, run.folder.adapter)
    return run


def assert_follows_fp32(run, base=None):
    losses = [step.loss for step in read_history(run.folder.history)]
    assert losses == pytest.approx(plain_training(run, base)[1], rel=0.01)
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


def test_fp32_is_a_plain_loop(plan):
    assert_matches_plain_training(train(plan(train__precision="fp32", train__ranks=1)))


@pytest.mark.parametrize("settings", [{}, {"train__compile": True}, {"train__zero": 3}], ids=str)
def test_bf16_follows_fp32_on_all_gpus_and_merges_and_scores(plan, gpus, settings):
    run = train(plan(train__precision="bf16", **settings))
    assert_follows_fp32(run)
    assert (state_of(run).ranks, state_of(run).compiled) == (gpus, "train__compile" in settings)
    ensure_merged(run)
    scored = (locate(str(run.folder.adapter), LoadOptions("fp32")), locate(str(run.folder.merged), LoadOptions()))
    exact, rounded = (EvalFolder(root=evaluate_model(one, run.config)).scores().metrics["candidate"] for one in scored)
    assert rounded["loss"] == pytest.approx(exact["loss"], rel=0.01)


def test_a_mixture_of_experts_compiles_and_merges(plan, tmp_path):
    base = save_base(tmp_path / "base", "qwen3_moe", num_experts=4, **EXPERTS)
    run = train(plan(model__base=base, train__precision="bf16", train__compile=True))
    assert_follows_fp32(run)
    assert (state_of(run).compiled, ensure_merged(run)) == (True, False)


def test_an_encoder_follows_fp32(plan, tmp_path):
    settings = {"embedding__temperature": 0.2, "train__ranks": 1, "model__base": save_encoder(tmp_path / "base")}
    runs = [train(plan(topic_rows(22), train__precision=precision, **settings)) for precision in ("bf16", "fp32")]
    rounded, exact = ([step.loss for step in read_history(run.folder.history)] for run in runs)
    assert (rounded, state_of(runs[0]).takes_packs) == (pytest.approx(exact, rel=0.02), True)


def test_a_resumed_run_is_the_same_experiment(plan):
    run = train(plan(train__save_every=3))
    shutil.rmtree(run.folder.adapter)
    shutil.rmtree(list_checkpoints(run.folder.checkpoints)[6])
    assert state_of(train(run)).resumed_from_step == 3
    assert_follows_fp32(run)


def test_qlora_follows_fp32_on_the_rounded_base(plan, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = save_base(tmp_path / "base", hidden_size=64)
    run = train(plan(model__base=base, model__quantization="nf4"))
    assert_follows_fp32(run, dequantized(base, tmp_path / "rounded"))
    assert not ensure_merged(run)


def train_beside_a_neighbour(job: TrainJob):
    """After step 3 of the first attempt, the GPU has no memory left to give."""
    for event in worker.train_worker(job):
        yield event
        if getattr(event, "step", 0) == 3 and not job.resume_from:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(0.0)


def test_the_run_goes_on_after_the_gpu_ran_out_of_memory(plan, monkeypatch, caplog):
    monkeypatch.setattr(launch, "_TARGET", "test_gpu:train_beside_a_neighbour")
    monkeypatch.setenv("PYTHONPATH", importing(__file__)["PYTHONPATH"])
    rows = [{"prompt": f"{n}" + "#" * 900, "completion": "yes"} for n in range(30)]
    run = train(plan(rows, train__save_every=2, train__ranks=1))
    assert "ran out of memory, and goes on" in caplog.text
    assert state_of(run).resumed_from_step == 2
    assert_follows_fp32(run)
