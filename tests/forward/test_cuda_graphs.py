"""The padding and the buffers of CUDA graphs, with a recorder that only keeps the work. test_gpu.py has torch's."""

import random
from functools import partial

import peft
import pytest
import torch
from models.test_families import two_prompts
from transformers import AutoModelForCausalLM

from regraft.data.tokenize import EMPTY
from regraft.forward import cuda_graphs
from regraft.forward.cuda_graphs import GraphedBlocks
from regraft.forward.paths import FastPath

from flash_on_cpu import flash_on_cpu
from reference import losses_of, mean_loss, plain_training, state_of
from tiny import save_base

# The rows of each pack: how many, the tokens that they share, and the most that each adds.
PACKS = [(3, 0, 20), (9, 30, 10), (2, 0, 30), (2, 5, 300), (40, 0, 25), (9, 30, 10), (1, 0, 2), (38, 0, 25)]


@pytest.fixture
def captured(monkeypatch):
    """Gives the length of each forward pass that is captured."""
    lengths = []

    class Recorder:
        new_stream = staticmethod(lambda device: None)

        def __init__(self, stream):
            pass

        def warm_up(self, work):
            work()

        def capture(self, work):
            lengths.extend([len(work.__self__.buffers.states)] * (work.__name__ == "forward"))
            return work

    monkeypatch.setattr(cuda_graphs, "Recorder", Recorder)
    monkeypatch.setattr(cuda_graphs, "are_possible", lambda device, dtype: dtype != torch.float32)
    with flash_on_cpu(unused_keys=True):
        yield lengths


def adapted(base):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()


def rows_of(count, shared, longest):
    draw = random.Random(count + longest)
    tokens = partial(draw.choices, range(3, 250))
    prefix = tokens(k=shared + 1)
    return [EMPTY.followed_by(prefix, tokens(k=draw.randint(longest // 2, longest))) for _ in range(count)]


def gradient_of(loss, model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([one.flatten() for one in torch.autograd.grad(loss, trained)]).float().cpu()


def assert_graphs_give_the_gradients_of_single_rows(base, device, dtype, tolerance):
    exact, model = adapted(base), adapted(base).to(device, dtype)
    path = FastPath(model, in_chunks=True, graphs=GraphedBlocks(model, most_tokens=1024))
    for rows in (rows_of(*pack) for pack in PACKS):
        wanted = mean_loss(exact, [(row.input_ids, row.labels) for row in rows])
        with path.in_use():
            loss = path.stage(rows)() / sum(row.label_count for row in rows)
            found, gradient = gradient_of(loss, model), gradient_of(wanted, exact)
        assert loss.item() == pytest.approx(wanted.item(), rel=tolerance / 10)
        assert (found - gradient).norm() < tolerance * gradient.norm()


def test_packs_that_grow_and_shrink_get_their_own_gradients(base, captured):
    assert_graphs_give_the_gradients_of_single_rows(base, torch.device("cpu"), torch.float16, tolerance=0.01)


def test_a_length_is_captured_once_after_the_longest_that_is_expected(base, captured):
    model = adapted(base).half()
    path = FastPath(model, in_chunks=True, graphs=GraphedBlocks(model, most_tokens=768))
    with path.in_use():
        for length in (500, 385, 130, 512, 256, 630, 641):
            starts = range(0, length, 128)
            path.stage([EMPTY.followed_by([3 + at // 128] * min(128, length - at), [4]) for at in starts])()
    assert captured == [640, 512, 256, 768]


def test_a_pass_whose_activations_were_overwritten_is_refused(base, captured):
    model = adapted(base).half()
    path = FastPath(model, in_chunks=True, graphs=GraphedBlocks(model, most_tokens=1024))
    with path.in_use():
        first, _ = (path.stage(rows_of(*pack))() for pack in PACKS[:2])
        with pytest.raises(RuntimeError, match="A later forward pass has overwritten"):
            first.backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_run_with_them_follows_a_plain_loop(plan, train, captured, fresh_compiler, dynamo_alone, compiled):
    run = train(plan(two_prompts(), train__precision="bf16", train__compile=compiled))
    assert (state_of(run).cuda_graphs, state_of(run).compiled) == (True, compiled)
    assert losses_of(run) == pytest.approx(plain_training(run)[1], rel=0.01)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2 * compiled


@pytest.mark.parametrize(
    "settings",
    [{"train__cuda_graphs": False}, {"lora__dropout": 0.1}, {"train__activation_checkpointing": True}],
    ids=str,
)
def test_runs_that_cannot_have_them(plan, train, captured, settings):
    state = state_of(train(plan(train__precision="bf16", train__max_steps=1, **settings)))
    assert (state.takes_packs, state.cuda_graphs, captured) == (True, False, [])


def test_a_layer_that_reads_the_rows_lengths_on_the_host_rules_them_out(plan, train, captured, tmp_path, caplog):
    base = save_base(tmp_path / "wide", head_dim=264, initializer_range=0.02)
    state = state_of(train(plan(model__base=base, train__precision="bf16", train__max_steps=1)))
    assert (state.takes_packs, state.cuda_graphs) == (True, False)
    assert "without CUDA graphs. With them, the model has layers that the flash kernel does not take" in caplog.text


def test_so_does_a_replay_that_ignores_its_inputs(plan, train, captured, monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs._Passes, "load", lambda *_: None)
    assert not state_of(train(plan(train__precision="bf16", train__max_steps=1))).cuda_graphs
    assert "without CUDA graphs. With them, on packed rows its loss is off" in caplog.text
