"""Layers that share an input are computed together. Each gives what PEFT's own layer gives, however it is called."""

import peft
import pytest
import torch
from torch import nn

from regraft.forward.fused_layers import fused_lora

CALLS = {
    "in order": ["q_proj x", "k_proj x", "v_proj x"],
    "in another order": ["v_proj x", "q_proj x", "k_proj x"],
    "on other inputs": ["q_proj x", "k_proj y", "v_proj y"],
    "one twice, and one never": ["q_proj x", "q_proj x", "k_proj x"],
}


@pytest.mark.parametrize("calls", CALLS.values(), ids=CALLS)
def test_outputs_and_gradients_are_pefts_own(calls):
    torch.manual_seed(0)
    layers = nn.ModuleDict({"q_proj": nn.Linear(6, 8), "k_proj": nn.Linear(6, 4, False), "v_proj": nn.Linear(6, 5)})
    sizes = {"r": 2, "lora_alpha": 3, "rank_pattern": {"k_proj": 3}, "alpha_pattern": {"v_proj": 7}}
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=[*layers], init_lora_weights=False, **sizes), layers)
    inputs = {name: torch.randn(2, 7, 6, requires_grad=True) for name in "xy"}
    sources = [*inputs.values(), *(weight for weight in layers.parameters() if weight.requires_grad)]

    def compute():
        outputs = [layers[layer](inputs[name]) for layer, name in map(str.split, calls)]
        loss = sum(output.sin().sum() for output in outputs)
        return outputs, torch.autograd.grad(loss, sources, materialize_grads=True)

    with fused_lora(layers):
        assert type(layers["q_proj"]) is not peft.tuners.lora.Linear
        fused = compute()
    torch.testing.assert_close(fused, compute())
