"""oneDNN's products, which are tested on any maker's CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from regraft.forward import matmul
from regraft.forward.matmul import reorder_weights, use_fast_matmul

from reference import assert_matches_plain_training, state_of
from tiny import save_base

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(params=[True, False], ids=["oneDNN", "default"])
def uses_onednn(request, monkeypatch):
    monkeypatch.setattr(matmul, "_PREFERS_ONEDNN", request.param)
    monkeypatch.setattr(matmul, "_FEWEST_PRODUCTS", 1)
    return request.param


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_logits_and_gradients_are_the_models_own(tmp_path, uses_onednn, family):
    model = AutoModelForCausalLM.from_pretrained(save_base(tmp_path, family))
    for name, weight in model.named_parameters():
        weight.requires_grad_(".1." in name or "wte" in name).data.normal_(std=0.2)
    trained, ids = [weight for weight in model.parameters() if weight.requires_grad], torch.arange(18).view(2, 9)
    trained += model.get_input_embeddings().requires_grad_().parameters()

    def compute():
        with torch.profiler.profile() as profile:
            output = model(ids, labels=ids)
        is_used = any("mkldnn" in event.name and "linear" in event.name for event in profile.events())
        return is_used, output.logits, torch.autograd.grad(output.loss, trained)

    with matmul.use_fast_matmul(model):
        is_used, *quick = compute()
    is_still_used, *own = compute()
    assert (is_used, is_still_used) == (uses_onednn, False)
    torch.testing.assert_close(quick, own)


def test_an_expert_without_tokens_gets_an_empty_product(uses_onednn):
    assert matmul.matmul(torch.ones(0, 3), torch.ones(3, 5)).shape == (0, 5)
    assert matmul.matmul(torch.ones(3, 0), torch.ones(0, 5)).tolist() == [[0] * 5] * 3


def test_training_is_a_plain_loop(plan, train, uses_onednn):
    run = train(plan(lora__targets="q_proj,down_proj"))
    assert state_of(run).takes_packs
    assert_matches_plain_training(run)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_reordered_weights_give_the_same_logits(tmp_path, monkeypatch, family):
    monkeypatch.setattr("regraft.forward.matmul._PREFERS_ONEDNN", True)
    monkeypatch.setattr("regraft.forward.matmul._FEWEST_PRODUCTS", 1)
    model, ids = AutoModelForCausalLM.from_pretrained(save_base(tmp_path, family)).eval(), torch.arange(20).view(2, -1)
    expected = model(ids).logits
    use_fast_matmul(model), reorder_weights(model)
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))  # Only its copy is read.
    torch.testing.assert_close(model(ids).logits, expected)
