"""The estimate of a pass's memory, against what autograd holds after a pass of the real size."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from regraft.data.tokenize import EMPTY
from regraft.lora.jobs import ensure_initial_adapter
from regraft.search.memory_estimate import _survey_on_paper
from regraft.training.distributed import World
from regraft.training.memory import ActivationMemory, choose_sizes
from regraft.training.trainable_model import load_trainable

from tiny import save_base

LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MODELS = {
    "llama": {},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **LINEAR},  # pads rows to chunks
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},  # keeps all its attention scores
    "qwen3_moe": {"num_experts": 128, "num_experts_per_tok": 2, "moe_intermediate_size": 128},  # copies its experts
}


def bytes_in_the_graph(loss, model):
    """By walking the backward graph, where the estimate uses hooks."""
    own = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    held, seen, waiting = {}, set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
        values = [getattr(node, name) for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors"]
        for storage in (one.untyped_storage() for one in tree_leaves(values) if isinstance(one, torch.Tensor)):
            held[storage.data_ptr()] = storage.nbytes()
    return sum(size for address, size in held.items() if address not in own)


@pytest.mark.parametrize(("rows", "length"), [(1, 40), (8, 40), (2, 700)])
@pytest.mark.parametrize("family", MODELS)
def test_the_estimate_is_within_a_fifth(plan, inline_jobs, tmp_path, family, rows, length):
    base = save_base(tmp_path / "base", family, **MODELS[family])
    run = plan([{"prompt": "#" * (length - 2), "completion": "1"}], model__base=base)
    ensure_initial_adapter(run.adapter_job)
    world = World(0, 1, torch.device("cpu"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_SIZE", "1")
        trainable = load_trainable(run.train_job, "fp32", world)
        task = run.objective.training_task(trainable, run.train_job, world)
    batch = [EMPTY.followed_by([10 + row] * (length - 1), [5]) for row in range(rows)]
    real = bytes_in_the_graph(task._plain.stage(batch)(), trainable.model)
    estimate = task._activation_memory._replace(logits=0).for_a_pass(rows * length, checkpointing=False)
    assert estimate == pytest.approx(real, rel=0.2)
    # `regraft check` has only the architecture, and must still know of the experts' copy.
    assert _survey_on_paper(run).activation_memory.constant == pytest.approx(
        task._activation_memory.constant, abs=0.05 * real
    )


@pytest.mark.parametrize(("constant", "expected"), [(0, (4096, False)), (4, (2048, False)), (16, (8192, True))])
def test_the_constant_part_takes_room_from_the_micro_batch(plan, constant, expected):
    activation_memory = ActivationMemory(activations=2**20, logits=0, blocks=32, constant=constant * 2**30)
    assert choose_sizes(plan().setup, activation_memory, 10 * 2**30, 200, "cuda") == expected
