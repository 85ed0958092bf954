"""The fused MLP against the architecture's own. Without a GPU, Triton's interpreter runs the kernels."""

from unittest import mock

import peft
import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from regraft.forward import kernels
from regraft.forward.fused_mlp import fused_mlps
from regraft.forward.kernels import swiglu

from reference import losses_of, plain_training, state_of
from tiny import save_base


def activate(gate, up, narrow, bs, a):
    of_gate, of_up = narrow.chunk(2, dim=1)
    hidden = functional.silu(gate + of_gate @ bs[0].T) * (up + of_up @ bs[1].T)
    return hidden, hidden @ a.T


def assert_the_kernels_agree_with_autograd(tokens, width, rank, device, dtype):
    torch.manual_seed(0)
    wide, thin = (tokens, width), (tokens, rank)
    shapes = wide, wide, (tokens, 2 * rank), (2, width, rank), (rank, width), wide, thin
    parts = [(torch.randn(shape) / (1 if shape == wide else 2)).to(device, dtype) for shape in shapes]
    exact = [part.cpu().double().requires_grad_() for part in parts]
    outputs = activate(*exact[:5])
    *of_inputs, of_bs, of_a = torch.autograd.grad(outputs, exact[:5], exact[5:])
    found = *swiglu.activate(*parts[:5]), *swiglu.gradients(*parts)
    for own, wanted in zip(found, (*outputs, *of_inputs, torch.cat([of_bs, of_a.T[None]])), strict=True):
        assert (own.cpu() - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("sizes", [(1, 64, 4), (520, 70, 16), (70, 520, 32)], ids=str)
def test_the_kernels_on_sizes_that_fill_no_tile(sizes):
    assert_the_kernels_agree_with_autograd(*sizes, "cpu", torch.float16)


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(swiglu, "activate", spy := mock.Mock(wraps=swiglu.activate))
    monkeypatch.setattr(kernels, "are_tuned_for", lambda device, dtype: True)
    return spy.call_args_list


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
    run = train(plan(train__compile=True, train__max_steps=3, lora__targets="gate_proj,up_proj,down_proj"))
    assert (state_of(run).compiled, bool(calls)) == (True, True)
    assert losses_of(run) == pytest.approx(plain_training(run)[1], rel=1e-5)
