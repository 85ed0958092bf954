"""Each family goes from a config to served answers. With REGRAFT_WRITE_DOCS=1, this writes docs/models.md's table."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoTokenizer

from regraft.inference import generation
from regraft.runs.run import ensure_merged

from families import FAMILIES, PROCESSOR, load_own_class, save_family
from places import ROOT
from reference import assert_same_weights, state_of, textbook_loop, weights_of
from tiny import chat, parity_rows

PAGE = ROOT / "docs" / "models.md"
QUESTIONS = ["is 7 even?", "odd?", "is 12 odd?", "the fox?", "is it?"]
TOWERS = re.compile("vision|visual|projector|connector")


def two_prompts():
    prompts = ("the quick brown fox. ", "user assistant system. ")
    return [row | {"prompt": prompts[n % 2] + row["prompt"]} for n, row in enumerate(parity_rows(10))]


@pytest.fixture(autouse=True)
def batches_of_unequal_sizes(monkeypatch):
    """A model may keep state from one batch for the next."""
    monkeypatch.setattr(generation, "_BATCH_TOKENS", {"cpu": 3 * 30})


def answers_of(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for text in QUESTIONS:
        prompt = tokenizer.apply_chat_template(chat(text)["messages"], add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=3, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        yield tokenizer.decode([token for token in written.tolist() if token != tokenizer.eos_token_id])


def assert_adds_up_to(merged, stored, modules):
    """As a server applies the exported adapter: with one rank and one scale, by the names in the base's files."""
    settings, factors = json.loads(Path("lora/adapter_config.json").read_text()), weights_of(Path("lora"))
    for module in modules:
        down, up = (factors[f"base_model.model.{module}.lora_{factor}.weight"] for factor in "AB")
        stored[f"{module}.weight"] += settings["lora_alpha"] / settings["r"] * up @ down
    torch.testing.assert_close(stored, merged, atol=1e-5, rtol=0)


def assert_is_in_the_table(name, *cells):
    row, lines = f"| {' | '.join([name, *cells])} |", PAGE.read_text().splitlines()
    if os.environ.get("REGRAFT_WRITE_DOCS"):
        start = next(n for n, line in enumerate(lines) if line.startswith("| Family")) + 2
        end = lines.index("", start)
        rows = {line.split(" | ")[0][2:]: line for line in [*lines[start:end], row]}
        lines[start:end] = [rows[family] for family in FAMILIES if family in rows]
        PAGE.write_text("\n".join(lines) + "\n")
    assert row in lines, "run 'make reference'"


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_as_a_plain_loop_does_merges_and_answers_as_predict_does(plan, train, regraft, tmp_path, name):
    base = save_family(tmp_path / "base", name)
    run = train(plan(two_prompts(), model__base=base, data__system="fox", train__max_steps=2, train__warmup_steps=0))
    plain = PeftModel.from_pretrained(load_own_class(base), run.folder.initial_adapter, is_trainable=True).eval()
    assert_same_weights(weights_of(run.folder.adapter), textbook_loop(run, plain)[0], tolerance=1e-4)
    assert not any(map(TOWERS.search, weights_of(run.folder.adapter)))

    ensure_merged(run)
    regraft("export", run.folder.merged, "--out=served")
    own, served, ids = load_own_class(base), load_own_class(Path("served")), torch.arange(3, 23)[None]
    towers = {key: weight for key, weight in own.state_dict().items() if TOWERS.search(key)}
    assert type(served) is type(own)
    torch.testing.assert_close({key: served.state_dict()[key] for key in towers}, towers, atol=0, rtol=0)
    assert {file: json.loads(Path("served", file).read_text()) for file in PROCESSOR if towers} == (
        PROCESSOR if towers else {}
    )
    with torch.no_grad():
        torch.testing.assert_close(served(input_ids=ids).logits, plain(input_ids=ids).logits, atol=1e-3, rtol=0)
    Path("asked.txt").write_text("\n".join(QUESTIONS))
    predicted = regraft("predict", run.folder.merged, "--file=asked.txt", "--max-new-tokens=3")["predictions"]
    assert [one["prediction"] for one in predicted] == list(answers_of(served, "served"))

    regraft("export", run.folder.root, "--adapter", "--out=lora")
    modules = {
        key.removeprefix("base_model.model.").partition(".lora_")[0].removesuffix(".base_layer")
        for key in weights_of(Path("lora"))
    }
    has_experts, stored = any(".experts." in module for module in modules), load_file(base / "model.safetensors")
    assert {f"{module}.weight" for module in modules} <= (stored if has_experts else own.state_dict()).keys()
    if has_experts:
        assert_adds_up_to(load_file(run.folder.merged / "model.safetensors"), stored, modules)
    assert state_of(run).fast_path, state_of(run).plain_because
    path = "fast, on padded rows" if state_of(run).padded_because else "fast"
    experts = ", with LoRA on the experts" * has_experts
    assert_is_in_the_table(
        name, f"`{FAMILIES[name][0]}`", path, "whole, with its processor" if towers else "yes", f"yes{experts}"
    )


def test_the_table_lists_no_other_family():
    table = PAGE.read_text().partition("| Family")[2].partition("\n\n")[0]
    assert [line.split(" | ")[0][2:] for line in table.splitlines()[2:]] == list(FAMILIES)
