"""Multimodal bases on text, and adapters that name the same layers in other ways."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from regraft import InputError
from regraft.data.tokenize import EMPTY
from regraft.forward.paths import FastPath
from regraft.inference.generation import choose_path
from regraft.lora.jobs import ensure_initial_adapter
from regraft.models.base import LM_HEAD
from regraft.runs.run import ensure_merged
from regraft.search.memory_estimate import forecast_memory

from families import LLAMA4, load_own_class, save_family
from reference import assert_same_function, mean_loss, random_adapter, weights_of
from tiny import CHATML, chat, save_base

IDS = torch.arange(3, 23)[None]


def adapted(model, folder, **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(model, config)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()(input_ids=IDS).logits


def rename(folder, change):
    save_file(
        {change(name): tensor for name, tensor in weights_of(folder).items()}, folder / "adapter_model.safetensors"
    )


def assert_merges_to(regraft, base, logits):
    regraft("merge", "adapter", "--base", base, "--out=merged", "--dtype=fp32")
    merged = load_own_class(Path("merged"))
    assert type(merged) is type(load_own_class(base))
    torch.testing.assert_close(merged(input_ids=IDS).logits, logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("load", [load_own_class, AutoModelForCausalLM.from_pretrained], ids=["whole", "for text"])
def test_an_adapter_of_either_class_merges_is_exported_for_vllm_and_is_continued(
    regraft, plan, inline_jobs, tmp_path, load
):
    base = save_family(tmp_path / "base", "Qwen3.5")
    logits = adapted(
        load(base), "adapter", target_modules=["q_proj", "up_proj"], rank_pattern={"layers.1.mlp.up_proj": 2}
    )
    assert_merges_to(regraft, base, logits)
    regraft("export", "adapter", "--adapter", "--out=lora")
    assert {name.partition(".layers.")[0] for name in weights_of(Path("lora"))} == {
        "base_model.model.model.language_model"
    }
    run = plan(model__base=base, lora__continue_from=str(tmp_path / "adapter"))
    ensure_initial_adapter(run.adapter_job)
    for folder in ("lora", run.folder.initial_adapter):
        model = peft.PeftModel.from_pretrained(load_own_class(base), folder)
        torch.testing.assert_close(model(input_ids=IDS).logits, logits, atol=1e-4, rtol=0)


def test_an_adapter_with_the_names_of_an_older_transformers_merges_with_its_tower(regraft, tmp_path, caplog):
    base = save_family(tmp_path / "base", "Gemma 3")
    logits = adapted(load_own_class(base), "adapter", target_modules=["q_proj"])

    def older(name):
        name = name.replace("model.model.language_model.", "model.language_model.model.").replace("vision_model.", "")
        return name.replace("model.model.vision_tower.", "model.vision_tower.vision_model.")

    rename(Path("adapter"), older)
    assert_merges_to(regraft, base, logits)
    assert "The merge is verified on text only" in caplog.text  # This base has no real processor.


def test_an_adapter_for_each_expert_as_an_older_transformers_had_them_merges(regraft, tmp_path):
    base, adapter = save_base(tmp_path / "base", "mixtral", num_local_experts=2), tmp_path / "adapter"
    random_adapter(base, adapter, target_modules=["q_proj"])
    weights, tensors = load_file(base / "model.safetensors"), {}
    for name in [name.removesuffix(".weight") for name in weights if ".experts." in name]:
        outputs, inputs = weights[f"{name}.weight"].shape
        down, up = 0.1 * torch.randn(4, inputs), 0.1 * torch.randn(outputs, 4)
        tensors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
        weights[f"{name}.weight"] += 2 * up @ down
    save_file(tensors, adapter / "adapter_model.safetensors")
    settings = json.loads((adapter / "adapter_config.json").read_text()) | {"target_modules": ["w1", "w2", "w3"]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    save_file(weights, shutil.copytree(base, tmp_path / "expected") / "model.safetensors")
    assert_merges_to(regraft, base, load_own_class(tmp_path / "expected")(IDS).logits)


def test_a_run_that_an_earlier_release_began_on_the_inner_model_goes_on_and_merges_whole(
    plan, train, monkeypatch, tmp_path
):
    run = plan(model__base=save_family(tmp_path / "base", "Qwen3.5"), train__max_steps=2, train__warmup_steps=0)
    inner = run.base.model_copy(update={"head": LM_HEAD.model_copy(update={"keeps_towers": False})})
    earlier = {"base": inner, "metadata": run.metadata.model_copy(update={"tokenization": 1})}
    ensure_initial_adapter(run.adapter_job.model_copy(update=earlier))
    ensure_merged(train(run))
    expected = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(run.base.folder), run.folder.adapter)
    assert all(tensor.any() for tensor in weights_of(run.folder.adapter).values())
    merged = load_own_class(run.folder.merged)
    assert type(merged).__name__ == "Qwen3_5ForConditionalGeneration"
    assert_same_function(merged, expected, 20)


@pytest.mark.parametrize(
    "settings",
    [
        {"lora__targets": "q_proj"},
        {"lora__whole_modules": "all"},
        {"model__quantization": "nf4", "model__new_tokens": "odd"},
    ],
    ids=str,
)
def test_no_setting_reaches_a_tower(plan, train, tmp_path, settings):
    base = save_family(tmp_path / "base", "Gemma 3")
    run = train(plan(model__base=base, train__max_steps=2, train__warmup_steps=0, **settings))
    assert not [name for name in weights_of(run.folder.adapter) if "vision" in name or "projector" in name]
    ensure_merged(run)
    before, after = (load_own_class(one).model.vision_tower.state_dict() for one in (base, run.folder.merged))
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_what_cannot_work_is_refused_before_training(plan, tmp_path):
    with pytest.raises(InputError, match="has no layer 'fc1'"):
        plan(model__base=(base := save_family(tmp_path / "base", "Gemma 3")), lora__targets="fc1")
    if not find_spec("timm"):
        transformers.AutoConfig.for_model("gemma3n").save_pretrained(base)
        with pytest.raises(InputError, match=r"cannot be built.*pip install timm"):
            forecast_memory(plan(model__base=base))
    transformers.AutoConfig.for_model("blip").save_pretrained(base)
    with pytest.raises(InputError, match="not a causal language model"):
        plan(model__base=base)


def test_a_template_that_only_the_processor_has_is_used(plan, tmp_path):
    base = save_family(tmp_path / "base", "LLaVA")
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert plan([chat(f"{n}?", "yes") for n in range(9)], model__base=base).data.summary.warnings == []


@pytest.mark.parametrize("length", [7, 12])
@torch.no_grad()
def test_llama_4_scales_queries_by_their_place_in_the_row_and_not_in_the_pack(tmp_path, length):
    base = save_base(tmp_path, "llama4_text", floor_scale=8, attn_scale=2.0, initializer_range=0.3, **LLAMA4)
    model = AutoModelForCausalLM.from_pretrained(base).eval()
    examples = [EMPTY.followed_by([20 + n] * (length - 2), [9, 8]) for n in range(6)]
    path = choose_path(model, [example.input_ids for example in examples])
    with path.in_use():
        losses = path.row_losses(examples)
    assert isinstance(path, FastPath)
    torch.testing.assert_close(losses, torch.stack([2 * mean_loss(model, [(e.input_ids, e.labels)]) for e in examples]))
