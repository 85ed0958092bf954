import math
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from regraft import GeneratedLora, InputError, export_lora, import_lora

from reference import assert_same_function, assert_same_updates, dense_updates, random_adapter, weights_of, with_adapter
from tiny import save_base

LAYOUTS = ["text-to-lora", "doc-to-lora"]


def square_pair(*leading):
    """With the rank equal to the width, no shape gives the orientation away."""
    torch.manual_seed(0)
    return {side: 0.1 * torch.randn(*leading, 32, 32) for side in "AB"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("family", "rslora"), [("llama", False), ("llama", True), ("gpt2", False), ("gpt2", True)])
def test_import_after_export_is_the_identity(regraft, tmp_path, family, rslora, layout):
    base = save_base(tmp_path / "base", family)
    adapter = random_adapter(base, "adapter", r=3, use_rslora=rslora)
    regraft("adapter", "export", adapter, "--layout", layout, "--out=stacked.safetensors")
    regraft("adapter", "import", "stacked.safetensors", "--out=back")
    torch.testing.assert_close(weights_of(Path("back")), weights_of(adapter), atol=0, rtol=0)
    assert_same_updates(dense_updates(base, "back"), dense_updates(base, adapter), tolerance=1e-12)


def test_a_subset_of_layers_with_unequal_ranks_comes_back_in_place(regraft, tmp_path):
    base = save_base(tmp_path / "base", num_hidden_layers=12)
    adapter = random_adapter(base, "adapter", target_modules=["k_proj"], rank_pattern={"10.self_attn.k_proj": 2})
    done = regraft("adapter", "export", adapter, "--layers=10,1-2", "--out=some.safetensors")
    assert done["shapes"] == {"self_attn.k_proj.A": [3, 4, 32], "self_attn.k_proj.B": [3, 16, 4]}
    stacked, whole = load_file("some.safetensors"), dense_updates(base, adapter)
    products = done["scale"] * stacked["self_attn.k_proj.B"].double() @ stacked["self_attn.k_proj.A"].double()
    expected = {(name := f"model.layers.{layer}.self_attn.k_proj.weight"): whole[name] for layer in (10, 1, 2)}
    assert_same_updates(dict(zip(expected, products, strict=True)), expected)
    regraft("adapter", "import", "some.safetensors", "--out=back")
    assert_same_updates(dense_updates(base, "back"), expected)


def test_each_layout_has_its_own_orientation_and_scale(regraft, base):
    pair, name = square_pair(3, 1), "model.layers.1.self_attn.q_proj.weight"
    down, up = pair["A"][2, 0].double(), pair["B"][2, 0].double()
    save_file({f"q_proj.{side}": tensor[2].clone() for side, tensor in pair.items()}, "text.safetensors")
    torch.save({"q_proj": pair}, "documents.pt")
    common = "--alpha=5", "--layers=1", "--base", base
    regraft("adapter", "import", "text.safetensors", "--layout=text-to-lora", *common, "--out=text")
    assert_same_updates(dense_updates(base, "text"), {name: 5 / math.sqrt(32) * up @ down})
    regraft("adapter", "import", "documents.pt", "--layout=doc-to-lora", "--document=2", *common, "--out=doc")
    assert_same_updates(dense_updates(base, "doc"), {name: 5 * up.T @ down})
    regraft("merge", "doc", "--out=merged")


@pytest.mark.parametrize(
    ("tensors", "flags", "message"),
    [
        ({"q_proj": square_pair(2)}, "--alpha=1", "does not state B's orientation"),
        ({"q_proj": square_pair(2)}, "--layout=text-to-lora", "does not state its scale"),
        ({"q_proj": square_pair(2)}, "--layout=text-to-lora --scale=1 --alpha=1", "not allowed with"),
        ({"q_proj": square_pair(1)}, "--layout=text-to-lora --scale=1", "stacked over 1 layers, not 2"),
        ({"q_proj": square_pair(1)}, "--layout=text-to-lora --scale=1 --layers=5", "has no layer 5"),
        ({"q_proj": square_pair(2)}, "--layout=text-to-lora --scale=1 --layers=1,1", "twice"),
        ({"q_proj": square_pair(3, 2)}, "--layout=doc-to-lora --scale=1", "Choose a document from 0 to 2"),
        ({"q_proj": square_pair(3, 2)}, "--layout=text-to-lora --scale=1", "Check the layout"),
        ({"up_proj": square_pair(2)}, "--layout=text-to-lora --scale=1", "(64, 32) in the model, but (32, 32)"),
        ({"qproj": square_pair(2)}, "--layout=text-to-lora --scale=1", "has no 'qproj'. Choose from"),
        ({"q_proj": {"A": torch.ones(2, 4, 32)}}, "--layout=text-to-lora --scale=1", "an A and a B for each"),
        ({"q_proj": square_pair(2), "note": Path()}, "--layout=text-to-lora --scale=1", "is not unpickled"),
    ],
)
def test_nothing_is_guessed(regraft, base, tensors, flags, message):
    torch.save(tensors, "generated.pt")
    assert message in regraft("adapter", "import", "generated.pt", *flags.split(), "--base", base, "--out=o", status=2)
    assert not Path("o").exists()


def test_a_flag_may_not_contradict_the_file_and_export_drops_nothing(regraft, base):
    regraft("adapter", "export", random_adapter(base, "a"), "--out=a.safetensors")
    for flag in ("--layout=doc-to-lora", "--scale=3", "--alpha=2", "--layers=1,0"):
        assert "states its" in regraft("adapter", "import", "a.safetensors", flag, "--out=out", status=2)
    assert "adapts the layers [0, 1]" in regraft(
        "adapter", "export", "a", "--layers=2", "--out=b.safetensors", status=2
    )
    for number, settings in enumerate([{"trainable_token_indices": [1]}, {"target_modules": ["lm_head"]}]):
        adapter = random_adapter(base, f"outside-{number}", **settings)
        assert "which is in no layer" in regraft("adapter", "export", adapter, "--out=b.safetensors", status=2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_python_functions_need_no_files(tmp_path, layout):
    base = save_base(tmp_path / "base", "gpt2")
    adapted, fresh = with_adapter(base, random_adapter(base, "a")), AutoModelForCausalLM.from_pretrained(base)
    generated = export_lora(adapted.peft_config["default"], peft.get_peft_model_state_dict(adapted), layout)
    with pytest.raises(InputError, match=r"'c_proj' could be .*attn.c_proj or .*mlp.c_proj"):
        import_lora(GeneratedLora(tensors={"c_proj": square_pair(2)}, layout=layout, scale=1), fresh)
    with pytest.raises(InputError, match="cannot be guessed"):
        GeneratedLora(tensors=generated.tensors, layout=layout)
    config, state = import_lora(generated, fresh)
    model = peft.get_peft_model(fresh, config).eval()
    peft.set_peft_model_state_dict(model, state)
    assert_same_function(model, adapted, 100, tolerance=0)
