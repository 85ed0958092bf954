"""The CPU's RMS normalisation, against each architecture's own layer."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from regraft.forward.fused_layers import fused_norms

from tiny import save_base


@pytest.mark.parametrize(("family", "is_fused"), [("llama", True), ("qwen3", True), ("gemma3_text", False)])
def test_logits_and_gradients_are_the_models_own(tmp_path, family, is_fused):
    model = AutoModelForCausalLM.from_pretrained(save_base(tmp_path, family))
    for name, weight in model.named_parameters():
        weight.requires_grad_("norm" not in name or "layers.0.input" in name).data.normal_(std=0.3)
    model.get_input_embeddings().weight.data[3] *= 1e-3  # so small that the epsilon counts
    trained, ids = [weight for weight in model.parameters() if weight.requires_grad], torch.arange(18).view(2, 9)

    def compute():
        with torch.profiler.profile() as profile:
            output = model(ids, labels=ids)
        is_used = any(event.name == "_Norm" for event in profile.events())
        return is_used, output.logits, torch.autograd.grad(output.loss, trained)

    with fused_norms(model):
        is_used, *fused = compute()
    is_still_used, *own = compute()
    assert (is_used, is_still_used) == (is_fused, False)
    torch.testing.assert_close(fused, own, rtol=1e-4, atol=1e-5)
