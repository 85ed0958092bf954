import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft import InputError, RegraftError
from regraft.merge import check, merging
from regraft.merge.check import Routing
from regraft.merge.jobs import MERGE_REPORT, MergeReport, merge_source
from regraft.runs.run import ensure_merged

from reference import random_adapter, weights_of, with_adapter
from tiny import CHATML, DEEPSEEK, EXPERTS, byte_tokenizer, chat, parity_rows, save_base

SHARP_EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 256, "num_hidden_layers": 1}

pytestmark = pytest.mark.usefixtures("inline_jobs")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def tables(model):
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


def assert_behaves_like(merged, base, adapter, tolerance=1e-4):
    model, ids = AutoModelForCausalLM.from_pretrained(merged), torch.arange(len(AutoTokenizer.from_pretrained(merged)))
    torch.testing.assert_close(
        model(ids[None]).logits, with_adapter(base, adapter)(ids[None]).logits, atol=tolerance, rtol=0
    )
    return model


@pytest.mark.parametrize(
    ("family", "tied", "padding"),
    [
        ("llama", False, 0),
        ("llama", True, 0),
        ("llama", False, 28),
        ("llama", True, 1),
        ("gpt2", True, 0),
        ("phi", False, 0),
    ],
)
def test_new_tokens_train_only_their_rows_and_merge_from_the_run_folder_alone(
    plan, train, tmp_path, out, family, tied, padding
):
    base = save_base(tmp_path / "base", family, padding=padding, tie_word_embeddings=tied)
    rows = [{"prompt": f"<ask>{n}", "completion": "<tell> <ask> yes"} for n in range(4)]
    run = train(plan(rows, model__base=base, model__new_tokens="<ask>,<tell>"))
    moved = shutil.move(run.folder.root, tmp_path / "moved")
    shutil.rmtree(tmp_path / "home")
    merge_source(moved, out)
    model, tokenizer = assert_behaves_like(out, base, moved / "adapter"), AutoTokenizer.from_pretrained(out)
    old = len(byte_tokenizer())
    assert tokenizer.encode("<ask><tell>") == [old, old + 1]
    assert model.config.tie_word_embeddings == tied
    started = with_adapter(base, moved / "initial").merge_and_unload()
    for table, original, start in zip(
        *map(tables, (model, AutoModelForCausalLM.from_pretrained(base), started)), strict=True
    ):
        assert len(table) == model.config.vocab_size == old + max(padding, 2)
        assert (table != start).any(dim=1).nonzero().flatten().tolist() == [old, old + 1]
        assert torch.equal(table[:old], original[:old])
        torch.testing.assert_close(start[old], original[byte_tokenizer().encode("<ask>")].mean(dim=0))


@pytest.mark.parametrize(
    ("settings", "end_of_turn_token"), [({}, "<|endoftext|>"), ({"data__chat_template": CHATML}, "<|im_end|>")]
)
def test_a_base_without_a_template_learns_its_end_of_turn_token_and_the_export_stops_on_it(
    plan, train, tmp_path, settings, end_of_turn_token
):
    base = save_base(tmp_path / "base", tokenizer=byte_tokenizer(chat_template=None))
    run = train(plan([chat("Hi", "yes")], model__base=base, train__max_steps=60, **settings))
    ensure_merged(run)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(run.folder.merged),
        AutoTokenizer.from_pretrained(run.folder.merged),
    )
    stop = tokenizer.convert_tokens_to_ids(end_of_turn_token)
    assert not torch.equal(tables(model)[1][stop], tables(AutoModelForCausalLM.from_pretrained(base))[1][stop])
    prompt = tokenizer.apply_chat_template(chat("Hi")["messages"], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(answer) == "yes" + end_of_turn_token
    assert any("default" in warning for warning in run.data.summary.warnings) == (not settings)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
    ],
)
def test_tied_tables_come_apart_only_when_the_adapter_parts_them(tmp_path, out, settings, stays_tied):
    base = save_base(tmp_path / "base", tie_word_embeddings=True)
    adapter = random_adapter(base, tmp_path / "adapter", r=2, **settings)
    merge_source(adapter, out)
    model = assert_behaves_like(out, base, adapter)
    assert model.config.tie_word_embeddings == torch.equal(*tables(model)) == stays_tied
    assert ("lm_head.weight" not in load_file(out / "model.safetensors")) == stays_tied


def test_a_half_precision_merge_is_made_in_fp32_and_its_error_is_reported(plan, train, base, out):
    run = train(plan(train__precision="bf16"))
    report = merge_source(run.folder.root, out)
    exact = with_adapter(base, run.folder.adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(
        load_file(out / "model.safetensors"), {k: v.bfloat16() for k, v in exact.items()}, atol=0, rtol=0
    )
    assert report.dtype == "bf16"
    assert 1e-3 < report.drift < report.tolerance < report.adapter_effect


def test_an_update_that_bf16_rounds_away_fails_the_merge_and_fp32_keeps_it(tmp_path, out):
    """The MLP's weights are 1 and -1 and cancel exactly, so all of its output is the update of 0.001."""
    base = save_base(tmp_path / "base", num_hidden_layers=1)
    weights = load_file(base / "model.safetensors")
    for name in ("gate", "up"):
        weights[f"model.layers.0.mlp.{name}_proj.weight"][32:] = weights[f"model.layers.0.mlp.{name}_proj.weight"][
            :32
        ].mul_(8)
    weights["model.layers.0.mlp.down_proj.weight"] = torch.cat([torch.ones(32, 32), -torch.ones(32, 32)], dim=1)
    save_file(weights, base / "model.safetensors")
    adapter = random_adapter(base, tmp_path / "adapter", r=2, target_modules=["down_proj"], lora_alpha=1)
    update = {name: torch.full_like(t, 0.001 if "lora_B" in name else 1) for name, t in weights_of(adapter).items()}
    save_file(update, adapter / "adapter_model.safetensors")
    with pytest.raises(RegraftError, match=r"bf16 merge does not behave like the adapter.*merge error is.*fp32"):
        merge_source(adapter, out, "bf16")
    assert not out.exists()
    merge_source(adapter, out, "fp32")
    assert_behaves_like(out, base, adapter, tolerance=1e-3)  # cancelling large sums is noisy even in fp32


def save_deepseek(folder, dtype):
    """As published: with a routing bias in fp32, whose differences bf16 cannot hold."""
    model = AutoModelForCausalLM.from_pretrained(save_base(folder, "deepseek_v3", **DEEPSEEK), dtype=dtype)
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(8 + torch.arange(8) / 100)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_router_stays_in_fp32_in_a_bf16_merge(tmp_path, out, stored):
    base = save_deepseek(tmp_path / "base", stored)
    merge_source(random_adapter(base, tmp_path / "adapter", target_modules=["o_proj"]), out, "bf16")
    before, after = (load_file(folder / "model.safetensors") for folder in (base, out))
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    torch.testing.assert_close(after[bias], before[bias], atol=0, rtol=0)
    as_loaded = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).state_dict()
    in_fp32 = [{name for name, one in weights.items() if one.dtype != torch.bfloat16} for weights in (after, as_loaded)]
    assert in_fp32[0] == in_fp32[1]


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("lfm2_moe", {"num_experts": 4, "num_dense_layers": 0, "layer_types": ["conv", "full_attention"]}),
        ("minimax_m2", {"num_local_experts": 4}),
    ],
)
def test_so_does_a_routers_bias_that_transformers_has_no_rule_for(tmp_path, out, family, shape):
    base = save_base(tmp_path / "base", family, **EXPERTS | shape)
    weights = load_file(base / "model.safetensors")
    biases = {name: 0.1 + torch.arange(4) / 1000 for name in weights if name.endswith("_bias")}
    save_file(weights | biases, base / "model.safetensors")
    merge_source(random_adapter(base, tmp_path / "adapter", target_modules=["q_proj"]), out, "bf16")
    assert len(biases) == 2
    torch.testing.assert_close(
        {name: load_file(out / "model.safetensors")[name] for name in biases}, biases, atol=0, rtol=0
    )


def test_a_sound_merge_passes_although_rounding_changes_a_choice_of_experts(tmp_path, out, monkeypatch):
    """Among these adapters are some whose merge fails if each pass may choose for itself."""
    base = save_base(tmp_path / "base", "qwen3_moe", num_experts=8, norm_topk_prob=True, **EXPERTS | SHARP_EXPERTS)
    adapters = [random_adapter(base, tmp_path / str(seed), seed, target_modules=["o_proj"]) for seed in range(6)]
    reports = [merge_source(adapter, out, "bf16") for adapter in adapters]
    assert all(report.drift < report.tolerance / 2 for report in reports)
    monkeypatch.setattr(merging, "run_probe", lambda model, rows, routed_as=None: check.run_probe(model, rows))
    with pytest.raises(RegraftError, match="the merge error is"):
        [merge_source(adapter, out, "bf16") for adapter in adapters]


@pytest.mark.parametrize(
    ("spoilt", "message"),
    [("gate.e_score_correction_bias", "choices of experts differ"), ("experts.3.up_proj.weight", "merge error")],
)
def test_a_spoilt_router_or_expert_still_fails_the_merge(tmp_path, out, monkeypatch, spoilt, message):
    def save_and_spoil(model, tokenizer, job, save=merging._save):
        save(model, tokenizer, job)
        weights, name = load_file(job.out / "model.safetensors"), f"model.layers.1.mlp.{spoilt}"
        save_file(weights | {name: 8 * weights[name].flip(0)}, job.out / "model.safetensors")

    monkeypatch.setattr(merging, "_save", save_and_spoil)
    base = save_deepseek(tmp_path / "base", torch.bfloat16)
    with pytest.raises(RegraftError, match=message):
        merge_source(random_adapter(base, tmp_path / "adapter", target_modules=["o_proj"]), out, "bf16")


def test_the_files_on_disk_are_what_is_verified(plan, train, monkeypatch):
    save = merging._save

    def save_and_spoil(model, tokenizer, job):
        save(model, tokenizer, job)
        weights = load_file(job.out / "model.safetensors")
        weights["model.layers.1.mlp.up_proj.weight"] *= 1.01
        save_file(weights, job.out / "model.safetensors")

    monkeypatch.setattr(merging, "_save", save_and_spoil)
    run = train(plan())
    with pytest.raises(RegraftError, match="does not behave like the adapter"):
        ensure_merged(run)
    assert not run.folder.merged.exists()


def test_a_damaged_or_missing_final_adapter_is_never_replaced_by_a_checkpoint(plan, train, base, out):
    run = train(plan(train__save_every=2))
    os.truncate(run.folder.adapter / "adapter_model.safetensors", 200)
    with pytest.raises(InputError, match=r"adapter is damaged: adapter_model.safetensors.*checkpoint-6"):
        merge_source(run.folder.root, out)
    shutil.rmtree(run.folder.adapter)
    with pytest.raises(InputError, match="has no final adapter"):
        merge_source(run.folder.root, out)
    assert not out.exists()
    merge_source(run.folder.checkpoints / "checkpoint-2", out)
    assert_behaves_like(out, base, run.folder.checkpoints / "checkpoint-2")


def test_a_foreign_adapter_that_is_cut_short_incomplete_or_for_another_base_is_refused(base, tmp_path, out):
    adapter = random_adapter(base, tmp_path / "adapter", r=2, target_modules=["up_proj"])
    for shape in ({"intermediate_size": 48}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}):
        with pytest.raises(InputError, match=r"does not fit.*up_proj"):
            merge_source(adapter, out, base_name=str(save_base(tmp_path / "other", **shape)))
    os.truncate(adapter / "adapter_model.safetensors", 200)
    with pytest.raises(InputError, match="is damaged"):
        merge_source(adapter, out)


def test_a_base_that_changed_since_training_is_refused(plan, train, tmp_path, out):
    run = train(plan(model__base=save_base(tmp_path / "base")))
    save_base(tmp_path / "base", initializer_range=0.2)
    with pytest.raises(InputError, match="has changed since this adapter was trained"):
        merge_source(run.folder.root, out)


def test_out_replaces_an_earlier_merge_but_nothing_of_the_users(plan, train, base, out):
    run = train(plan())
    merge_source(run.folder.root, out)
    assert merge_source(run.folder.root, out, "fp16").dtype == "fp16"
    (out / "notes.txt").write_text("mine")
    for occupied in (out, base, run.folder.adapter):
        with pytest.raises(InputError, match="Name a new folder"):
            merge_source(run.folder.root, occupied)
    assert (out / "notes.txt").read_text() == "mine"


def test_the_bases_generation_settings_are_kept(plan, train, tmp_path):
    base = save_base(tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "eos_token_id": [0, 2]}))
    run = train(plan(parity_rows(4), model__base=base))
    ensure_merged(run)
    saved = json.loads((run.folder.merged / "generation_config.json").read_text())
    assert (saved["temperature"], set(saved["eos_token_id"])) == (0.6, {0, 2})


def test_the_tolerance_is_three_times_what_rounding_does_to_the_base_and_nan_fails():
    def compared(error):
        base, routing = torch.zeros(4, 9), Routing()
        logits = base + 10, base + 10 + error, base, base + 0.1
        return check.compare(*(check.Pass(one, torch.ones(1, 9), routing) for one in logits), "bf16")

    assert compared(0.3).tolerance == pytest.approx(3 * 0.1 + 1e-4 * 10)
    for error in (0.31, float("nan")):
        with pytest.raises(RegraftError, match="does not behave like the adapter"):
            compared(error)


def test_another_precision_is_merged_anew(plan, train):
    assert not ensure_merged(run := train(plan()))
    assert [ensure_merged(plan(merge__dtype="bf16")) for _ in range(2)] == [False, True]
    assert {one.dtype for one in load_file(run.folder.merged / "model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_new_token_that_no_row_has_is_verified_too(plan, train, monkeypatch, dtype):
    def save_and_spoil(model, tokenizer, job, save=merging._save):
        model.get_input_embeddings().weight.data[-1] *= 1.05
        save(model, tokenizer, job)

    monkeypatch.setattr(merging, "_save", save_and_spoil)
    run = train(plan(model__new_tokens="<unused>", merge__dtype=dtype))
    with pytest.raises(RegraftError, match="does not behave like the adapter: the embeddings of 1 of its added"):
        ensure_merged(run)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_reserved_token_has_no_part_in_the_merge_error(tmp_path, dtype):
    """Its embedding may be nearly zero, and fp16 then has no other number for it."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<reserved>"]})
    base = save_base(tmp_path / "base", tokenizer=tokenizer, tie_word_embeddings=False)
    adapter, drifts = random_adapter(base, tmp_path / "adapter", target_modules=["q_proj"]), []
    for scale in (1, 1e-20):
        weights = {name: weight.clone() for name, weight in load_file(base / "model.safetensors").items()}
        weights["model.embed_tokens.weight"][-1] *= scale
        save_file(weights, base / "model.safetensors")
        merge_source(adapter, out := tmp_path / f"times-{scale}", dtype)
        drifts.append(MergeReport.load(out / MERGE_REPORT).drift)
    assert drifts[0] == drifts[1] > 0
