"""The fused MLP against the architecture's own. Here plain torch stands in for the kernels, which test_gpu.py runs."""

from types import SimpleNamespace

import peft
import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from regraft.forward import fused_mlp
from regraft.forward.fused_mlp import fused_mlps
from regraft.training.checkpoints import read_history

from reference import plain_training, state_of
from tiny import save_base


def activate(gate, up, narrow, bs, a):
    of_gate, of_up = narrow.chunk(2, dim=1)
    hidden = functional.silu(gate + of_gate @ bs[0].T) * (up + of_up @ bs[1].T)
    return hidden, hidden @ a.T


def gradients(gate, up, narrow, bs, a, of_hidden, of_next):
    """Written out, since autograd is off inside an operator."""
    narrows = narrow.chunk(2, dim=1)
    gate, up, of_hidden = gate + narrows[0] @ bs[0].T, up + narrows[1] @ bs[1].T, of_hidden + of_next @ a
    of_both = torch.ops.aten.silu_backward(of_hidden * up, gate), of_hidden * functional.silu(gate)
    of_narrow = torch.cat([one @ b for one, b in zip(of_both, bs, strict=True)], dim=1)
    of_bs = [one.T @ own for one, own in zip(of_both, narrows, strict=True)]
    return *of_both, of_narrow, torch.stack([*of_bs, (functional.silu(gate) * up).T @ of_next])


@pytest.fixture
def calls(monkeypatch):
    made = []
    kernels = SimpleNamespace(activate=lambda *parts: made.append(1) or activate(*parts), gradients=gradients)
    monkeypatch.setattr(fused_mlp, "_kernels", lambda: kernels)
    monkeypatch.setattr(fused_mlp, "has_kernels", lambda model: True)
    return made


@pytest.mark.parametrize(
    ("family", "settings", "lora", "fused_blocks"),
    [
        ("llama", {}, {"alpha_pattern": {"up_proj": 3}}, 2),
        ("qwen3", {}, {"rank_pattern": {"layers.0.mlp.up_proj": 2}}, 1),
        ("llama", {}, {"r": 33}, 0),
        ("llama", {}, {"target_modules": ["gate_proj", "up_proj"]}, 0),
        ("llama", {"mlp_bias": True}, {}, 0),
        ("gemma2", {}, {}, 0),
    ],
    ids=["plain", "unequal ranks", "a high rank", "a layer without LoRA", "biases", "another activation"],
)
def test_logits_and_gradients_are_the_models_own(tmp_path, calls, family, settings, lora, fused_blocks):
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | lora)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(save_base(tmp_path, family, **settings)), config)
    trained, ids = [weight for weight in model.parameters() if weight.requires_grad], torch.arange(18).view(2, 9)

    def compute():
        output = model(ids, labels=ids)
        return output.logits, torch.autograd.grad(output.loss, trained)

    with fused_mlps(model):
        fused = compute()
    torch.testing.assert_close(fused, compute(), rtol=1e-4, atol=1e-5)
    assert len(calls) == fused_blocks


def test_a_compiled_run_uses_it_and_follows_a_plain_loop(plan, train, calls, fresh_compiler, tracing_compiler):
    run = train(plan(train__compile=True))
    assert (state_of(run).compiled, bool(calls)) == (True, True)
    losses = [step.loss for step in read_history(run.folder.history)]
    assert losses == pytest.approx(plain_training(run)[1], rel=1e-5)
