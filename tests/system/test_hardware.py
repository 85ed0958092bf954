"""Machines with GPUs, as far as one without can stand in: a driver's library, device files and torch's answers."""

import gc
import re
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from regraft import InputError, RegraftError
from regraft.doctor.checks import check_devices
from regraft.inference import loading
from regraft.models.loading import best_device
from regraft.records import Record
from regraft.system import hardware, launchers
from regraft.system.jobs import run_job
from regraft.training import deepspeed, distributed, engine_setup, launch

from places import ROOT, importing

HEALTHY = {"driver": 13000, "torch_cuda": "13.0", "count": 2, "capability": (9, 0)}
FAULTS = {
    "a wheel without CUDA": ({"torch_cuda": None, "count": 0}, "built without CUDA. Install a CUDA build"),
    "GKE's library path": ({"driver": None, "count": 0}, "libcuda.* LD_LIBRARY_PATH .*/usr/local/nvidia/lib64"),
    "an old driver": ({"driver": 12040}, r"CUDA 13.0, .* only CUDA 12.4. Install driver 580 or later"),
    "a GPU that is off the bus": ({"count": 0}, "CUDA finds no GPU. Check that nvidia-smi"),
    "an old GPU": ({"capability": (7, 0)}, "no kernels for a GPU of compute capability 7.0, only sm_75.* Install"),
    "a GPU between the builds": ({"capability": (10, 0)}, "no kernels for a GPU of compute capability 10.0"),
}


@pytest.fixture
def gpu_machine(tmp_path, monkeypatch):
    def build(**changes):
        facts, library = HEALTHY | changes, tmp_path / "libcuda.so.1"
        if facts["driver"]:
            source = f"int cuDriverGetVersion(int *version) {{ *version = {facts['driver']}; return 0; }}"
            subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True)
        (tmp_path / "nvidia0").touch()
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(hardware, "_DRIVER_LIBRARY", str(library))
        monkeypatch.setattr(torch.version, "cuda", facts["torch_cuda"])
        monkeypatch.setattr(torch.cuda, "device_count", lambda: facts["count"])
        monkeypatch.setattr(torch.cuda, "is_available", lambda: facts["count"] > 0)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: facts["capability"])

    return build


@pytest.mark.parametrize(("fault", "message"), FAULTS.values(), ids=FAULTS)
def test_a_gpu_that_torch_cannot_use_stops_a_run_and_the_doctor_says_why(gpu_machine, plan, regraft, fault, message):
    gpu_machine(**fault)
    for step in (plan, best_device):
        with pytest.raises(RegraftError, match=f"GPU cannot be used. .*{message}.* set CUDA_VISIBLE_DEVICES=-1"):
            step()
    checks = {check["name"]: check for check in regraft("doctor", status=1, output="json")["checks"]}
    assert re.search(message, "{detail} {remedy}".format(**checks["devices"]))
    assert (checks["devices"]["status"], checks["training"]["status"]) == ("failed", "skipped")


@pytest.mark.parametrize(
    "changes",
    [{}, {"driver": 12020, "torch_cuda": "12.8"}, {"capability": (13, 0)}],
    ids=["equal", "an older minor", "by PTX"],
)
def test_gpus_that_work_are_counted_and_described(gpu_machine, monkeypatch, changes):
    gpu_machine(**changes)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30))
    assert check_devices() == "H100, H100, each with at least 80 GiB. Training is in bf16."
    assert (hardware.gpu_count(), hardware.best_precision()) == (2, "bf16")


@pytest.mark.parametrize("hidden", ["", "-1", "NoDevFiles"])
def test_gpus_that_are_hidden_on_purpose_are_no_error(gpu_machine, monkeypatch, hidden):
    gpu_machine(torch_cuda=None, count=0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert hardware.gpu_count() == 0


def test_nor_is_a_gpu_whose_file_this_job_may_not_open(gpu_machine, tmp_path):
    gpu_machine(count=0)
    (tmp_path / "nvidia0").unlink()
    (tmp_path / "nvidia0").symlink_to("refused")
    assert hardware.gpu_count() == 0


def test_the_image_finds_gkes_driver_and_has_every_extra():
    image, project = (ROOT / "deployments" / "Dockerfile").read_text(), (ROOT / "pyproject.toml").read_text()
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in image
    assert re.search(r"/src\[(.*)\]", image)[1] == re.search(r'"regraft\[(.*)\]"', project)[1]


class Attention(Record):
    has_cudnn: bool = True


def report_attention(job: Attention):
    yield Attention(has_cudnn=torch.backends.cuda.cudnn_sdp_enabled())


def test_no_child_process_uses_cudnns_attention():
    events, here = [], importing(__file__)
    run_job("Asking", "test_hardware:report_attention", Attention(), events.append, [here])
    assert (torch.backends.cuda.cudnn_sdp_enabled(), events) == (True, [{"has_cudnn": False}])


def test_a_scored_model_is_freed_before_the_next_is_loaded(plan, finish, monkeypatch):
    models, alive = [], []

    def load_in_a_cycle(*arguments, load=loading.load_model):
        alive.append(sum(model() is not None for model in models))
        model = load(*arguments)
        model.__dict__["hook"] = model.forward  # as accelerate's, on a model that is spread over GPUs
        models.append(weakref.ref(model))
        return model

    monkeypatch.setattr(loading, "load_model", load_in_a_cycle)
    gc.disable()
    try:
        finish(plan())
    finally:
        gc.enable()
    assert alive == [0, 0]


@pytest.mark.parametrize(
    ("launcher", "visible", "is_refused"),
    [("torchrun", 1, True), ("srun", 2, False), ("srun", 1, False), ("torchrun", 4, False)],
)
def test_more_tasks_than_gpus_are_refused_before_training(plan, monkeypatch, launcher, visible, is_refused):
    four = launchers.Allocation(launcher, "job", {"WORLD_SIZE": "4", "LOCAL_SIZE": "4"})
    monkeypatch.setattr(engine_setup, "current_allocation", lambda: four)
    monkeypatch.setattr(engine_setup, "gpu_count", lambda: visible)
    if is_refused:
        with pytest.raises(InputError, match=f"{launcher} started 4 tasks .* GPUs is {visible}. Start one task for"):
            plan()
    else:
        assert plan().setup.ranks == 4


def test_fewer_tasks_than_gpus_get_a_warning(caplog):
    engine_setup._require_a_gpu_each(launchers.Allocation("srun", "job", {"LOCAL_SIZE": "2"}), gpus=4)
    assert "leaves GPUs idle. Have srun start one task for each" in caplog.text


@pytest.mark.parametrize(
    ("visible", "refused"),
    [(["abc"] * 3, []), (["a", "b", "c"], []), (["ab"] * 3, [0, 2]), (["a"] * 3, [0, 1, 2])],
    ids=["a GPU each", "Slurm shows each its own", "three slots on two GPUs", "three on one"],
)
def test_ranks_that_would_share_a_gpu_refuse_to_start(tmp_path, monkeypatch, visible, refused):
    """Threads stand in for the ranks, and letters for the GPUs that each sees."""

    def join(rank):
        place = {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": "3",
            launch.RENDEZVOUS: str(tmp_path / "meet"),
        }
        own.environ, own.gpus = place, visible[rank]
        return own.gpus[distributed.World.join(stall_minutes=1).device.index]

    own = threading.local()
    monkeypatch.setattr(distributed, "os", own)
    monkeypatch.setattr(distributed, "gpu_count", lambda: len(own.gpus))
    monkeypatch.setattr(
        distributed, "distributed", SimpleNamespace(is_initialized=bool, init_process_group=lambda *_: None)
    )
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=own.gpus[gpu.index]))
    with ThreadPoolExecutor(3) as ranks:
        joins = [ranks.submit(join, rank) for rank in range(3)]
    assert [rank for rank, one in enumerate(joins) if one.exception()] == refused
    assert all("would share one. Lower the hostfile's slots" in str(joins[rank].exception()) for rank in refused)
    assert refused or [one.result() for one in joins] == ["a", "b", "c"]


def test_more_trained_weights_than_cublas_can_count():
    class AsOnCuda(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            is_blas = func.overloadpacket.__name__ in ("dot", "vdot", "mv", "mm", "addmv")
            assert not (is_blas and args[0].numel() >= 2**31), "cuBLAS takes 32-bit lengths"
            return func(*args, **(kwargs or {}))

    gradient = torch.empty(2**31 + 8, device="meta")
    weights = deepspeed._Weights([gradient])
    with AsOnCuda():
        weights([gradient]).backward()
    assert weights.vectors[0].grad.shape == gradient.shape
