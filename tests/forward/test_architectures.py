"""Whichever path the start-up check takes, the numbers are the model's own."""

import logging
from collections import ChainMap

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from regraft.data.tokenize import EMPTY
from regraft.forward import paths
from regraft.forward.paths import FastPath, PlainPath
from regraft.inference.generation import Answer, choose_path, generate
from regraft.inference.references import Reference, ReferenceReader
from regraft.runs.run import ensure_merged

from reference import assert_matches_plain_training, mean_loss, state_of, with_adapter
from tiny import EXPERTS, parity_rows, save_base

MIXED_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA4 = {"attention_chunk_size": 4, "floor_scale": 3, "attn_scale": 1.0, "no_rope_layers": [1, 0], "moe_layers": []}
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
    pytest.param("gemma2", {"attn_logit_softcapping": 0.05}, None, id="gemma2: capped attention"),
    pytest.param("gpt_oss", {"num_local_experts": 4, **EXPERTS, **MIXED_WINDOWS}, None, id="gpt_oss: sinks"),
    pytest.param("llama4_text", LLAMA4, None, id="llama4: chunks, and a scale by position"),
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
    assert state.fast_path, state.plain_because
    assert fallback_reason in state.padded_because if fallback_reason else state.padded_because is None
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


@pytest.mark.parametrize(("family", "settings", "fallback_reason"), FAMILIES)
@torch.no_grad()
def test_answers_from_references_are_those_of_greedy_decoding(tmp_path, family, settings, fallback_reason):
    model = AutoModelForCausalLM.from_pretrained(save_base(tmp_path, family, initializer_range=0.3, **settings)).eval()
    prompts = [[50 + n % 2, 60, 70, 80] + [100 + n] * (1 + n % 3) for n in range(8)] + [[7]]
    written = [greedy(model, prompt, 5) for prompt in prompts]
    stop = written[0][2]
    # Each is followed for another number of tokens, and the last ones end before the answer does.
    answers = [[*ids[: n % 6], 9, 8] if n < 7 else ids[:2] for n, ids in enumerate(written)]
    references = [Reference(EMPTY.followed_by(*pair), pair[0]) for pair in zip(prompts, answers, strict=True)]
    references += [Reference(EMPTY.followed_by(prompts[1], [3]), prompts[1]), Reference(EMPTY.followed_by([4], [5, 6]))]
    losses, found = score(choose_path(model, prompts), references, 5, [stop])
    expected = [ids[: ids.index(stop)] if stop in ids else ids for ids in [*written, written[1]]]
    assert found == {at: Answer(ids, cut_short=len(ids) == 5) for at, ids in enumerate(expected)}
    alone = [one.label_count * float(mean_loss(model, [(one.input_ids, one.labels)])) for one, _ in references]
    assert losses == pytest.approx(dict(enumerate(alone)), rel=1e-4)


def greedy(model, prompt, tokens):
    ids = list(prompt)
    for _ in range(tokens):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def score(*arguments):
    parts = list(ReferenceReader(*arguments).score())
    return [dict(ChainMap(*own)) for own in zip(*parts, strict=True)]


@torch.no_grad()
def test_no_token_of_a_reference_is_computed_twice(base, monkeypatch):
    model, prompts = AutoModelForCausalLM.from_pretrained(base).eval(), [[n] * 10 for n in range(20, 26)]
    written, path = [greedy(model, prompt, 4) for prompt in prompts], choose_path(model, prompts)
    answers = [*written[:4], *([*ids[:2], 0, 0] for ids in written[4:])]
    monkeypatch.setattr("regraft.inference.references.FORWARD_TOKENS", {"cpu": 13})
    counts = count_embedded_tokens(monkeypatch)
    _, found = score(
        path, [Reference(EMPTY.followed_by(p, a), p) for p, a in zip(prompts, answers, strict=True)], 4, [0]
    )
    assert [found[at].ids for at in range(6)] == written
    assert counts == [13] * 6 + [2]


@torch.no_grad()
def test_a_batch_that_runs_out_of_memory_goes_on_in_halves(base, monkeypatch):
    model, prompts = AutoModelForCausalLM.from_pretrained(base).eval(), [[n] * n for n in range(3, 9)]
    written, path, steps = [greedy(model, prompt, 5) for prompt in prompts], choose_path(model, prompts), []

    def fail_once(_, __, logits):
        steps.append(len(logits))
        if steps.count(6) == 2 and len(logits) == 6:
            raise torch.OutOfMemoryError

    model.lm_head.register_forward_hook(fail_once)
    _, found = score(path, [Reference(EMPTY.followed_by(prompt, [0, 0]), prompt) for prompt in prompts], 5, [0])
    assert ([found[at].ids for at in range(6)], steps[-1]) == (written, 3)


def test_the_last_mlp_runs_only_where_a_label_is_predicted(plan, train, monkeypatch):
    tokens, own = [], LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, states: tokens.append(states.shape[1]) or own(self, states))
    train(plan([{"prompt": "#" * 40, "completion": digit} for digit in "1234"]))
    assert tokens[-2:] == [40 + 4, 1 + 4]


@pytest.mark.parametrize(("family", "settings"), [("gemma2", {}), ("granite", {"logits_scaling": 4.0}), ("cohere", {})])
def test_logits_that_a_config_caps_or_scales_are_taken_in_chunks(tmp_path, family, settings):
    model = AutoModelForCausalLM.from_pretrained(save_base(tmp_path, family, **settings)).eval()
    assert choose_path(model, [[1, 2, 3], [4, 5, 6]]).in_chunks


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_logits_that_a_model_changes_in_a_way_of_its_own_are_not(plan, train, tmp_path, monkeypatch, family):
    monkeypatch.setattr("regraft.forward.losses.Head.finished", lambda self, logits: 2 * logits)
    run = train(plan(model__base=save_base(tmp_path / family, family), train__max_steps=2))
    assert state_of(run).fast_path
    assert_matches_plain_training(run)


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


def test_a_window_that_only_the_models_mask_knows_is_noticed_in_bf16_too(plan, train, tmp_path, monkeypatch):
    monkeypatch.setattr("regraft.forward.packs._chunk", lambda layer: None)
    settings = {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 64}
    base = save_base(tmp_path / "base", "llama4_text", **settings)
    run = train(plan(model__base=base, train__precision="bf16", lora__targets="q_proj"))
    assert "attention_chunk_size by a mask of its own" in state_of(run).padded_because


def test_long_rows_and_several_chunks_of_logits(plan, train, monkeypatch):
    monkeypatch.setattr("regraft.forward.losses.CHUNK", 4)
    rows = [{"prompt": "#" * 600 + "?" * n * 400, "completion": "no, odd"} for n in range(3)]
    run = train(plan(rows, model__new_tokens="odd", data__max_length=2000, train__micro_batch_tokens=4000))
    assert state_of(run).takes_packs
    assert_matches_plain_training(run)
