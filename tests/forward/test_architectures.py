"""Whichever path the start-up check takes, the numbers are the model's own."""

import logging

import pytest
import torch
from transformers import AutoModelForCausalLM

from regraft.data.tokenize import EMPTY
from regraft.forward import paths
from regraft.forward.paths import FastPath, PlainPath
from regraft.inference.generation import choose_path, generate
from regraft.runs.run import ensure_merged

from reference import assert_matches_plain_training, mean_loss, state_of, with_adapter
from tiny import EXPERTS, parity_rows, save_base

MIXED_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = [
    pytest.param("llama", {"attention_bias": True}, None, id="llama"),
    pytest.param("gpt2", {"resid_pdrop": 0.5}, None, id="gpt2: learned positions"),
    pytest.param("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}, None, id="opt: offset positions"),
    pytest.param("gpt_neox", {"num_key_value_heads": 4}, None, id="gpt_neox: parallel blocks"),
    pytest.param("qwen3", {"tie_word_embeddings": True}, None, id="qwen3: normed heads"),
    pytest.param("phi3", {}, None, id="phi3: fused projections"),
    pytest.param("mistral", {"sliding_window": 4}, None, id="mistral: a window"),
    pytest.param("gemma3_text", MIXED_WINDOWS, None, id="gemma3: some windows"),
    pytest.param("granite", {"logits_scaling": 4.0}, None, id="granite: scaled logits"),
    pytest.param("cohere", {}, None, id="cohere: scaled logits"),
    pytest.param("gemma2", {"attn_logit_softcapping": None}, None, id="gemma2: capped logits"),
    pytest.param("mixtral", {"num_local_experts": 4}, None, id="mixtral: experts"),
    pytest.param("qwen3_moe", {"num_experts": 4, **EXPERTS}, None, id="qwen3_moe: experts"),
    pytest.param("gemma2", {}, "caps its attention scores", id="gemma2: capped attention"),
    pytest.param("gpt_oss", {"num_local_experts": 4, **EXPERTS}, "has attention sinks", id="gpt_oss: sinks"),
    pytest.param("bloom", {}, "packed rows", id="bloom: its own attention"),
    pytest.param("mamba", {}, "would see each other", id="mamba: recurrent"),
    pytest.param("lfm2", {"layer_types": ["conv", "full_attention"]}, "would see each other", id="lfm2: convolutions"),
]


def rows_with_two_prompts():
    prompts = ("the quick brown fox. ", "user assistant system. ")
    return [row | {"prompt": prompts[n % 2] + row["prompt"]} for n, row in enumerate(parity_rows(15))]


@pytest.mark.parametrize(("family", "settings", "fallback_reason"), FAMILIES)
def test_training_and_merging(plan, train, tmp_path, family, settings, fallback_reason):
    base = save_base(tmp_path / family, family, **settings)
    run = train(plan(rows_with_two_prompts(), model__base=base, model__new_tokens="really", train__max_steps=3))
    state = state_of(run)
    assert state.fast_path == (fallback_reason is None), state.plain_because
    assert fallback_reason is None or fallback_reason in state.plain_because
    assert_matches_plain_training(run)
    ensure_merged(run)
    ids, merged = torch.arange(20)[None], AutoModelForCausalLM.from_pretrained(run.folder.merged)
    torch.testing.assert_close(
        merged(ids).logits, with_adapter(base, run.folder.adapter)(ids).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("family", "settings", "fallback_reason"), FAMILIES)
@torch.no_grad()
def test_losses_and_answers(tmp_path, family, settings, fallback_reason):
    model = AutoModelForCausalLM.from_pretrained(save_base(tmp_path, family, initializer_range=0.3, **settings)).eval()
    prompts = [[50 + n % 2, 60, 70, 80, 90] + [100 + n] * (1 + n % 3) for n in range(6)] + [[7]]
    examples = [EMPTY.followed_by(prompt, [9, 8]) for prompt in prompts]
    path = choose_path(model, [example.input_ids for example in examples])
    assert isinstance(path, FastPath) == (fallback_reason is None)
    with path.in_use():
        losses = path.row_losses(examples)
    torch.testing.assert_close(losses, torch.stack([2 * mean_loss(model, [(e.input_ids, e.labels)]) for e in examples]))
    (answers,) = generate(path, prompts, 4, [0])
    for at, prompt in enumerate(prompts):
        ids = answers[at].ids + [0] * (not answers[at].cut_short)
        assert model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == ids


def count_embedded_tokens(monkeypatch):
    counts, embed = [], torch.nn.Embedding.forward
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, ids: counts.append(ids.numel()) or embed(self, ids))
    return counts


@pytest.mark.parametrize(("dropout", "tokens"), [(0, 40 + 4), (0.1, 4 * (40 + 1))])
def test_training_computes_a_prefix_once_unless_there_is_dropout(plan, train, monkeypatch, dropout, tokens):
    counts = count_embedded_tokens(monkeypatch)
    train(plan([{"prompt": "#" * 40, "completion": digit} for digit in "1234"], lora__dropout=dropout))
    assert counts[-1] == tokens


def test_generation_computes_each_prefix_once(base, monkeypatch):
    prompts = [[document] * 40 + [question, 9] for document in (5, 6) for question in range(10, 14)]
    path = choose_path(AutoModelForCausalLM.from_pretrained(base).eval(), prompts)
    counts = count_embedded_tokens(monkeypatch)
    list(generate(path, prompts, 1, [0]))
    assert sum(counts) == 2 * 40 + 8 * 2


def test_a_fault_that_no_exact_test_knows_is_caught_by_the_comparison(plan, train, base, monkeypatch, caplog):
    sound = paths.hidden_states
    monkeypatch.setattr(paths, "hidden_states", lambda *arguments: sound(*arguments) * 1.01)
    assert_matches_plain_training(train(plan()))
    assert "plain path, because on packed rows" in caplog.text
    with caplog.at_level(logging.INFO, "regraft"):
        assert isinstance(choose_path(AutoModelForCausalLM.from_pretrained(base), [[1, 2, 3], [4, 5, 6]]), PlainPath)
    assert "Evaluation takes the plain path" in caplog.text


def test_a_window_that_only_the_models_mask_knows_is_noticed_in_bf16_too(plan, train, tmp_path):
    settings = {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 64}
    base = save_base(tmp_path / "base", "llama4_text", **settings)
    run = train(plan(model__base=base, train__precision="bf16", lora__targets="q_proj"))
    assert "attention_chunk_size by a mask of its own" in state_of(run).plain_because


def test_long_rows_and_several_chunks_of_logits(plan, train, monkeypatch):
    monkeypatch.setattr(paths, "CHUNK", 4)
    rows = [{"prompt": "#" * 600 + "?" * n * 400, "completion": "no, odd"} for n in range(3)]
    run = train(plan(rows, model__new_tokens="odd", data__max_length=2000, train__micro_batch_tokens=4000))
    assert state_of(run).fast_path
    assert_matches_plain_training(run)
