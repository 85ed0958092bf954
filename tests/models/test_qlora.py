"""Against transformers' own 4-bit loader."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from regraft import InputError
from regraft.models import quantization
from regraft.runs.run import ensure_merged
from regraft.runs.validation import RunInputs

from reference import assert_matches_plain_training, dequantized, with_adapter
from tiny import save_base


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [("llama", {"hidden_size": 64}, {"train__ranks": 2}), ("gpt2", {"n_embd": 64}, {"model__new_tokens": "really"})],
)
def test_it_trains_on_merges_into_and_is_scored_with_the_rounded_base(
    plan, train, regraft, config_file, tmp_path, family, shape, settings
):
    base = save_base(tmp_path / "base", family, **shape)
    rounded = dequantized(base, tmp_path / "rounded")
    run = train(plan(model__base=base, model__quantization="nf4", **settings))
    assert_matches_plain_training(run, rounded)
    ensure_merged(run)
    ids = torch.arange(20)[None]
    logits = AutoModelForCausalLM.from_pretrained(run.folder.merged)(ids).logits
    torch.testing.assert_close(logits, with_adapter(rounded, run.folder.adapter)(ids).logits, atol=1e-4, rtol=0)
    assert (logits - with_adapter(base, run.folder.adapter)(ids).logits).abs().max() > 0.01
    merged, adapted = (regraft("evaluate", model, config_file) for model in (run.folder.merged, run.folder.adapter))
    assert adapted["metrics"]["candidate"]["loss"] == pytest.approx(merged["metrics"]["candidate"]["loss"], rel=1e-5)
    assert "rounded to 4 bits" in regraft("export", run.folder.root, "--adapter", "--out", tmp_path / "out", status=2)


def test_experts_that_stay_unquantised_are_pointed_out(plan, train, tmp_path, caplog):
    base = save_base(tmp_path / "base", "mixtral", hidden_size=64, num_local_experts=4)
    train(plan(model__base=base, model__quantization="nf4", lora__targets="q_proj", train__max_steps=1))
    assert "Only 11% of the blocks' weights can be held in 4 bits" in caplog.text


def test_it_is_another_run_and_another_request(plan):
    exact, rounded = plan(), plan(model__quantization="nf4")
    assert exact.id != rounded.id
    assert RunInputs(exact.config).request.key != RunInputs(rounded.config).request.key


def test_without_bitsandbytes_the_config_is_refused(plan, monkeypatch):
    monkeypatch.setattr("regraft.system.hardware.find_spec", lambda name: None)
    with pytest.raises(InputError, match="'qlora' extra"):
        plan(model__quantization="nf4")


@pytest.mark.parametrize("is_misread", [False, True])
def test_a_kernel_that_misreads_narrow_layers_is_pointed_out(monkeypatch, caplog, is_misread):
    def dequantize(packed, state):
        codes = torch.stack([packed >> 4, packed & 15], dim=-1).view(-1, 64).long()
        return (state.code[codes] * state.absmax.roll(int(is_misread))[:, None]).view(state.shape)

    monkeypatch.setattr(quantization, "_dequantize", dequantize)
    layer = torch.nn.Linear(32, 8)
    layer.weight.data *= torch.arange(1, 9)[:, None]
    list(quantization.round_block(layer, torch.device("cpu")))
    assert ("reads 4-bit layers wrongly" in caplog.text) == is_misread
