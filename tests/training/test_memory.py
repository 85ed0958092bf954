"""Runs that do not fit: smaller micro-batches, checkpointing, sharding and streaming. Also the children's code."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from regraft import InputError
from regraft.data.store import TokenStore
from regraft.errors import OutOfMemoryError
from regraft.forward.paths import FastPath
from regraft.lora.jobs import ensure_initial_adapter
from regraft.merge.jobs import merge_source
from regraft.models.loading import MappedModel
from regraft.records import Record
from regraft.system.jobs import run_job
from regraft.training import launch, worker
from regraft.training.checkpoints import read_history
from regraft.training.distributed import World
from regraft.training.launch import TrainJob
from regraft.training.memory import ActivationMemory, choose_sizes
from regraft.training.trainable_model import choose_zero_stage, load_trainable

from places import importing
from reference import (
    assert_matches_plain_training,
    assert_same_weights,
    dequantized,
    plain_training,
    state_of,
    weights_of,
    with_adapter,
)
from tiny import DEEPSEEK, parity_rows, save_base

GIB = 2**30
HERE = importing(__file__)


@pytest.mark.parametrize(
    ("settings", "free", "longest_row", "expected"),
    [
        ({}, 80, 200, (8192, False)),
        ({}, 4, 200, (2048, False)),
        ({}, 1, 200, (4096, True)),
        ({}, 8, 16_000, (8192, True)),
        ({"train__micro_batch_tokens": 300}, 1, 200, (300, False)),
        ({"train__activation_checkpointing": False}, 1, 200, (512, False)),
    ],
)
def test_sizes_follow_free_memory(plan, settings, free, longest_row, expected):
    activation_memory = ActivationMemory(activations=2**20, logits=0, blocks=32)
    assert choose_sizes(plan(**settings).setup, activation_memory, free * GIB, longest_row, "cuda") == expected


def test_the_measured_activation_memory_decides_a_real_run(plan, train, tmp_path, monkeypatch):
    """Four times the layers need four times the memory."""
    monkeypatch.setattr(World, "free_memory", lambda world: 6e6)
    bases = (save_base(tmp_path / str(layers), num_hidden_layers=layers) for layers in (4, 16))
    shallow, deep = (train(plan(model__base=base, train__max_steps=2)) for base in bases)
    assert (state_of(shallow).activation_checkpointing, state_of(deep).activation_checkpointing) == (False, True)
    assert 128 <= state_of(shallow).micro_batch_tokens < 1024
    assert_matches_plain_training(deep)


def train_on_a_small_device(job: TrainJob):
    """From step 4 on, the last rank's allocator really fails unless the settings are lean enough."""
    summed_loss, steps = FastPath._summed_loss, []
    is_last = int(os.environ["RANK"]) == job.setup.ranks - 1
    is_lean = job.setup.activation_checkpointing is True and job.setup.micro_batch_tokens <= int(os.environ["FITS"])

    def greedy(path, pack):
        if is_last and not is_lean and (job.resume_from or len(steps) >= 3):
            torch.empty(2**50)
        return summed_loss(path, pack)

    FastPath._summed_loss, advanced = greedy, worker._advanced
    worker._advanced = lambda state, step: steps.append(step) or advanced(state, step)
    yield from worker.train_worker(job)


@pytest.fixture
def small_device(monkeypatch, train):
    monkeypatch.setattr(launch, "run_job", run_job)
    monkeypatch.setattr(launch, "_TARGET", "test_memory:train_on_a_small_device")
    monkeypatch.setenv("PYTHONPATH", HERE["PYTHONPATH"])
    return lambda tokens: monkeypatch.setenv("FITS", str(tokens))


def test_after_running_out_of_memory_the_same_experiment_goes_on_from_its_checkpoint(plan, train, small_device, caplog):
    small_device(1000)
    run = train(plan(train__save_every=2, train__ranks=2))
    assert "ran out of memory, and goes on with activation checkpointing" in caplog.text
    assert (state_of(run).resumed_from_step, state_of(run).activation_checkpointing) == (2, True)
    assert_matches_plain_training(run)


def test_every_remedy_is_tried_before_the_run_gives_up(plan, monkeypatch):
    tried = []

    def run_out(job, on_event):
        setup = job.setup
        tokens = 8192 if setup.micro_batch_tokens == "auto" else setup.micro_batch_tokens
        tried.append((tokens, setup.activation_checkpointing is True, setup.zero))
        on_event(dict(zip(("micro_batch_tokens", "activation_checkpointing", "zero"), tried[-1], strict=True)))
        raise OutOfMemoryError("")

    monkeypatch.setattr(launch, "run_workers", run_out)
    run = plan([{"prompt": "#" * 298, "completion": "1"}], train__batch_size=16, train__ranks=2)
    with pytest.raises(OutOfMemoryError, match=r"rows of up to 300 tokens. Lower data.max_length"):
        launch.ensure_trained(run.train_job)
    assert tried == [
        *[(8192, False, 2), (2400, False, 2), (1200, False, 2)],
        *[(1200, True, 2), (600, True, 2), (300, True, 2), (300, True, 3)],
    ]


@pytest.mark.parametrize(
    ("settings", "base_size", "device", "stage", "offloads"),
    [
        ({}, 16, "cuda", 0, False),
        ({}, 140, "cuda", 3, True),
        ({}, 140, "cpu", 0, False),
        ({"train__ranks": 4}, 16, "cuda", 2, False),
        ({"train__ranks": 4}, 140, "cuda", 3, False),
        ({"train__ranks": 4}, 800, "cuda", 3, True),
        ({"train__ranks": 4, "train__zero": 1}, 140, "cuda", 1, False),
        ({"train__deepspeed": {"zero_optimization": {"offload_param": {"device": "cpu"}}}}, 1, "cuda", 3, True),
    ],
)
def test_the_stage_follows_the_bases_size_and_the_devices(plan, settings, base_size, device, stage, offloads):
    setup = choose_zero_stage(plan(**settings).setup, base_size * GIB, 80 * GIB, device)
    assert (setup.zero, "offload_param" in setup.deepspeed["zero_optimization"]) == (stage, offloads)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train__compile": True, "train__zero": 3}, "cannot be compiled under ZeRO stage 3"),
        ({"model__quantization": "nf4", "train__zero": 3}, "cannot shard a 4-bit base"),
        ({"train__deepspeed": {"zero_optimization": {"offload_param": {"device": "nvme"}}}}, "has no nvme_path"),
    ],
)
def test_what_cannot_go_together_is_refused(plan, settings, message):
    with pytest.raises(InputError, match=message):
        plan(**settings)


@pytest.mark.parametrize(("stage", "offload"), [(2, "offload_param"), (0, "offload_optimizer")])
def test_an_offload_that_the_stage_ignores_is_pointed_out(plan, caplog, stage, offload):
    assert (
        plan(train__zero=stage, train__deepspeed={"zero_optimization": {offload: {"device": "cpu"}}}).setup.zero
        == stage
    )
    assert f"{offload} has no effect at ZeRO stage {stage}" in caplog.text


OFFLOADED = {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"}


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("mixtral", {"num_local_experts": 8}, {"train__activation_checkpointing": True}),
        ("gpt2", {}, {"model__new_tokens": "really", "train__deepspeed": {"zero_optimization": OFFLOADED}}),
        ("mamba", {}, {"train__micro_batch_tokens": 24}),
    ],
)
def test_a_sharded_base_trains_like_a_whole_one(plan, train, tmp_path, family, shape, settings):
    """The third step's one row leaves a rank with nothing to do."""
    base, rows = save_base(tmp_path / "base", family, **shape), parity_rows(11)
    run = train(plan(rows, model__base=base, data__eval_fraction=0, train__ranks=2, train__zero=3, **settings))
    assert (state_of(run).zero, state_of(run).fast_path, state_of(run).takes_packs) == (3, True, family != "mamba")
    assert_matches_plain_training(run)


def test_a_base_on_nvme_trains_like_one_in_memory(plan, train, tmp_path):
    """Slices under a megabyte would stay in memory. The buffers asked for are those of DeepSpeed's examples."""
    if not AsyncIOBuilder().is_compatible():
        pytest.skip("offload to NVMe needs libaio's headers")
    shape = {"hidden_size": 768, "intermediate_size": 768, "head_dim": 192, "num_key_value_heads": 4}
    base = save_base(tmp_path / "base", num_hidden_layers=4, initializer_range=0.02, **shape)
    nvme = {"device": "nvme", "nvme_path": str(tmp_path / "nvme"), "buffer_count": 5}
    zero = {"offload_param": nvme | {"max_in_cpu": 0}, "offload_optimizer": nvme, "stage3_max_reuse_distance": 1e9}
    run = train(plan(model__base=base, train__ranks=2, train__lr=1e-3, train__deepspeed={"zero_optimization": zero}))
    assert len(list((tmp_path / "nvme").rglob("*param.tensor.swp"))) == 2 * 4 * 7
    assert_matches_plain_training(run)


def test_sharded_bf16_follows_unsharded_bf16(plan, train):
    run = train(plan(train__precision="bf16"))
    whole = weights_of(run.folder.adapter)
    shutil.rmtree(run.folder.root)
    train(plan(train__precision="bf16", train__ranks=2, train__zero=3))
    assert_same_weights(weights_of(run.folder.adapter), whole, tolerance=5e-3)


@pytest.mark.parametrize("settings", [{"train__ranks": 2, "train__zero": 3}, {"model__quantization": "nf4"}], ids=str)
def test_a_base_whose_router_stays_in_fp32_trains_in_bf16_when_it_is_mapped(plan, train, tmp_path, settings):
    base = save_base(tmp_path / "base", "deepseek_v3", initializer_range=0.02, **DEEPSEEK)
    run = train(plan(model__base=base, lora__targets="o_proj", train__precision="bf16", **settings))
    losses = plain_training(run, dequantized(base, tmp_path / "rounded") if run.metadata.quantization else base)[1]
    assert [step.loss for step in read_history(run.folder.history)] == pytest.approx(losses, rel=0.005)


class Holding(Record):
    share: float


def watch_shards(job: TrainJob):
    """The most of the base that this rank holds, in its slices and in gathered weights, between two passes' blocks."""
    world, held, gathered = World.join(stall_minutes=30), [], []
    trainable = load_trainable(job, "fp32", world)
    weights = list(trainable.model.parameters())

    def note(*_):
        gathered.extend(torch.multiprocessing.reductions.StorageWeakRef(w.untyped_storage()) for w in weights)
        sizes.update({ref.cdata: w.numel() for ref, w in zip(gathered[-len(weights) :], weights, strict=True)})
        alive = {ref.cdata for ref in gathered if not ref.expired()}
        held.append(sum(w.ds_tensor.numel() for w in weights) + sum(sizes[key] for key in alive))

    sizes, store = {}, TokenStore(job.data)
    blocks = trainable.model.base_model.model.model.layers
    for block in blocks:
        block.mlp.register_forward_hook(note)
    with job.objective.training_task(trainable, job, world) as task:
        path = task.choose_path()[0]
        for block in blocks:
            block.mlp.register_full_backward_hook(note)
        trainable.adapter.accumulate(path.stage([store[0]])())
    yield Holding(share=max(held) / sum(weight.ds_numel for weight in weights))


@pytest.mark.parametrize(("family", "shape"), [("llama", {}), ("mixtral", {"num_local_experts": 4})])
def test_under_stage_3_no_rank_holds_the_whole_base(plan, inline_jobs, tmp_path, family, shape):
    lean = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    base = save_base(tmp_path / "base", family, num_hidden_layers=16, **shape)
    run, found = plan(model__base=base, train__ranks=2, train__deepspeed={"zero_optimization": lean | {"stage": 3}}), []
    ensure_initial_adapter(run.adapter_job)
    environments = [launch.local_rank(n, 2) | HERE | {launch.RENDEZVOUS: str(tmp_path / "meet")} for n in range(2)]
    run_job("Watching", "test_memory:watch_shards", run.train_job, found.append, environments)
    assert [0.5 < holding["share"] < 0.7 for holding in found] == [True, True], found


def is_in_a_file(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        if start <= tensor.data_ptr() < end:
            return inode != "0"
    raise LookupError


@pytest.mark.parametrize(("family", "shape"), [("gemma", {"hidden_size": 40}), ("mixtral", {"num_local_experts": 2})])
def test_a_mapped_model_has_one_block_in_memory_and_the_logits_of_a_loaded_one(tmp_path, family, shape):
    base = save_base(tmp_path / "base", family, num_hidden_layers=3, **shape)
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    mapped, in_memory = MappedModel(tmp_path / "half", "fp32", False, tmp_path), []
    blocks, ids = mapped.model.model.layers, torch.arange(9)[None]

    def note(*_):
        in_memory.append([any(w.ndim > 1 and not is_in_a_file(w) for w in block.parameters()) for block in blocks])

    blocks[1].mlp.register_forward_hook(note)
    with mapped.streaming(), torch.no_grad():
        logits = mapped.model(ids).logits
    assert in_memory == [[False, True, False]]
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "half", dtype=torch.float32)
    torch.testing.assert_close(logits, loaded(ids).logits)


def test_a_mapped_model_keeps_a_weight_that_its_architecture_creates_in_fp32(base, tmp_path, monkeypatch):
    def create_in_fp32(norm, *arguments, create=LlamaRMSNorm.__init__, **options):
        create(norm, *arguments, **options)
        norm.weight = torch.nn.Parameter(norm.weight.float())

    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    monkeypatch.setattr(LlamaRMSNorm, "__init__", create_in_fp32)
    mapped = MappedModel(tmp_path / "half", "bf16", False, tmp_path)
    mapped.fetch(mapped.model.parameters())
    assert (mapped.model.model.norm.weight.dtype, mapped.model.lm_head.weight.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize(("family", "shape"), [("llama", {}), ("mixtral", {"num_local_experts": 2})])
def test_the_merge_reads_and_writes_shards(plan, train, tmp_path, monkeypatch, family, shape):
    base, out = save_base(tmp_path / "base", family, **shape), tmp_path / "out"
    names = set(load_file(base / "model.safetensors"))
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    model.save_pretrained(base, max_shard_size=20_000)
    (base / "model.safetensors").unlink()
    run = train(plan(model__base=base))
    monkeypatch.setattr("regraft.merge.merging._SHARD_BYTES", 20_000)
    merge_source(run.folder.root, out, "bf16")
    shards = list(map(load_file, out.glob("model-*.safetensors")))
    assert len(shards) > 2
    assert {name for shard in shards for name in shard} == names
    expected = with_adapter(base, run.folder.adapter).merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out).state_dict(), expected, atol=0, rtol=0)
    assert not list(tmp_path.glob(".regraft-*"))
