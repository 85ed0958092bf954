"""`regraft adapter` against dense arithmetic on what PEFT itself merges."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from regraft.cli.main import main
from regraft.lora.adapter import Update
from regraft.models.metadata import TrainedRows

from reference import (
    assert_same_function,
    assert_same_updates,
    dense_updates,
    fingerprint,
    random_adapter,
    truncated,
    weights_of,
    with_adapter,
)
from tiny import byte_tokenizer, parity_rows, save_base

every_kind = pytest.mark.parametrize(
    ("family", "rslora"), [("llama", False), ("llama", True), ("gpt2", False), ("gpt2", True)]
)


def settings_of(adapter):
    return json.loads(Path(adapter, "adapter_config.json").read_text())


@every_kind
def test_growing_changes_nothing_and_every_new_direction_can_learn(regraft, tmp_path, family, rslora):
    base = save_base(tmp_path / "base", family)
    adapter = random_adapter(base, "adapter", use_rslora=rslora, lora_alpha=6)
    before = fingerprint(adapter)
    regraft("adapter", "resize", adapter, "--rank=7", "--out=grown")
    regraft("adapter", "resize", "grown", "--rank=10", "--out=twice")
    assert_same_updates(dense_updates(base, "twice"), dense_updates(base, adapter), tolerance=1e-12)
    assert (settings_of("twice")["r"], settings_of("twice")["use_rslora"]) == (10, rslora)
    model, ids = with_adapter(base, Path("twice"), is_trainable=True), torch.arange(60)[None]
    model(ids, labels=ids).loss.backward()
    gradients = [weight.grad for name, weight in model.named_parameters() if "lora_B" in name]
    assert {int(torch.linalg.matrix_rank(gradient)) for gradient in gradients} == {10}
    assert fingerprint(adapter) == before


@every_kind
def test_shrinking_is_the_truncated_svd_and_reports_what_it_keeps(regraft, tmp_path, monkeypatch, family, rslora):
    base = save_base(tmp_path / "base", family)
    adapter = random_adapter(base, "adapter", r=6, use_rslora=rslora, rank_pattern={"o_proj": 8, "c_fc": 8})
    monkeypatch.delattr(Update, "dense")
    report = regraft("adapter", "resize", adapter, "--rank=3", "--out=small")["modules"]
    whole = dense_updates(base, adapter)
    assert_same_updates(dense_updates(base, "small"), {name: truncated(one, 3) for name, one in whole.items()})
    for name, one in whole.items():
        kept = (truncated(one, 3).square().sum() / one.square().sum()).item()
        assert report[name.removesuffix(".weight")]["energy"] == pytest.approx(kept)


@every_kind
def test_an_energy_gives_each_module_the_lowest_rank_that_keeps_it(regraft, tmp_path, family, rslora):
    base = save_base(tmp_path / "base", family)
    adapter = random_adapter(base, "adapter", r=12, use_rslora=rslora)
    report = regraft("adapter", "resize", adapter, "--energy=0.9", "--out=small")["modules"]
    expected = {}
    for name, one in dense_updates(base, adapter).items():
        rank = next(r for r in range(1, 13) if truncated(one, r).square().sum() >= 0.9 * one.square().sum())
        assert report[name.removesuffix(".weight")]["rank"] == rank
        expected[name] = truncated(one, rank)
    assert len({module["rank"] for module in report.values()}) > 1
    assert_same_updates(dense_updates(base, "small"), expected)
    capped = regraft("adapter", "resize", adapter, "--energy=0.9", "--rank=2", "--out=capped")["modules"]
    assert {module["rank"] for module in capped.values()} == {2}


def test_ranks_beyond_a_layers_width_zero_updates_and_tables_resize_too(regraft, base):
    adapter = random_adapter(base, "adapter", r=24, target_modules=["k_proj", "embed_tokens", "lm_head"])
    weights = weights_of(adapter)
    weights["base_model.model.lm_head.lora_B.weight"].zero_()
    save_file(weights, adapter / "adapter_model.safetensors")
    report = regraft("adapter", "resize", adapter, "--rank=20", "--out=small")["modules"]
    expected = {name: truncated(one, 20) for name, one in dense_updates(base, adapter).items()}
    assert_same_updates(dense_updates(base, "small"), expected)
    assert report["lm_head"]["energy"] == report["model.layers.0.self_attn.k_proj"]["energy"] == 1
    assert all(tensor.any(dim=1).all() for name, tensor in weights_of(Path("small")).items() if "lora_A" in name)


@every_kind
def test_a_weighted_sum_is_exact_across_ranks_scalings_and_targets(regraft, tmp_path, family, rslora):
    base = save_base(tmp_path / "base", family)
    some = {"target_modules": ["c_attn" if family == "gpt2" else "v_proj"], "layers_to_transform": [1]}
    adapters = [
        random_adapter(base, "one", 1, r=2, use_rslora=rslora, **some),
        random_adapter(base, "two", 2, r=5, lora_alpha=3),
        random_adapter(base, "three", 3, r=3, use_rslora=True),
    ]
    updates, weights = [dense_updates(base, adapter) for adapter in adapters], [0.5, -2, 1]
    total = {name: sum(w * one.get(name, 0) for w, one in zip(weights, updates, strict=True)) for name in updates[1]}
    regraft("adapter", "combine", *adapters, "--weights=0.5,-2,1", "--out=sum")
    assert_same_updates(dense_updates(base, "sum"), total)
    regraft("adapter", "combine", *adapters, "--weights=0.5,-2,1", "--method=svd", "--rank=4", "--out=svd")
    assert_same_updates(dense_updates(base, "svd"), {name: truncated(one, 4) for name, one in total.items()})


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_ties_trims_elects_and_averages_the_whole_updates(regraft, tmp_path, family):
    def ties(updates, weights):
        trimmed = torch.stack([one * (one.abs() > one.abs().quantile(0.75)) for one in updates])
        agrees = trimmed.sign() == trimmed.sum(dim=0).sign()
        return (trimmed * torch.tensor(weights)[:, None, None] * agrees).sum(dim=0) / agrees.sum(dim=0).clamp(min=1)

    base = save_base(tmp_path / "base", family)
    one, two = (dense_updates(base, random_adapter(base, name, rank, r=rank)) for name, rank in (("a", 2), ("b", 3)))
    words = "adapter", "combine", "a", "b", "--method=ties", "--density=0.25", "--weights=1,0.5"
    report = regraft(*words, "--out=ties")["modules"]
    whole = {name: ties([one[name], two[name]], [1, 0.5]) for name in one}
    assert_same_updates(dense_updates(base, "ties"), {name: truncated(one, 5) for name, one in whole.items()}, 1e-5)
    for name, matrix in whole.items():
        kept = (truncated(matrix, 5).square().sum() / matrix.square().sum()).item()
        assert report[name.removesuffix(".weight")]["energy"] == pytest.approx(kept, rel=1e-4)


def test_dare_drops_entries_at_random_and_rescales_the_rest(regraft, base):
    name = "model.layers.0.mlp.up_proj.weight"
    one, two = (dense_updates(base, random_adapter(base, n, seed))[name] for seed, n in enumerate("ab"))
    for out, seed in (("dare", 0), ("again", 0), ("other", 1)):
        words = "--method=dare", "--density=0.25", "--weights=1,-3", "--rank=32", f"--seed={seed}"
        regraft("adapter", "combine", "a", "b", *words, "--out", out)
    found = dense_updates(base, "dare")[name]
    gaps, which = (torch.stack([0 * one, 4 * one, -12 * two, 4 * one - 12 * two]) - found).abs().min(dim=0)
    assert gaps.max() < 1e-5
    assert (which.flatten().bincount() / which.numel()).tolist() == pytest.approx(
        [9 / 16, 3 / 16, 3 / 16, 1 / 16], abs=0.04
    )
    assert torch.equal(dense_updates(base, "again")[name], found)
    assert not torch.equal(dense_updates(base, "other")[name], found)


def test_results_keep_tokens_rows_format_and_what_was_trained_on(regraft, plan, train, base):
    first = train(plan(parity_rows(6), model__new_tokens="really"))
    second = train(plan(parity_rows(6, start=50), model__new_tokens="really,even?"))
    token, rows = len(byte_tokenizer()), "base_model.model.lm_head.token_adapter.trainable_tokens_delta"
    regraft("adapter", "combine", first.name, second.folder.root, "--weights=3,1", "--out=both")
    one, two, both = (
        weights_of(folder)[rows] for folder in (first.folder.adapter, second.folder.adapter, Path("both"))
    )
    torch.testing.assert_close(both, torch.stack([0.75 * one[0] + 0.25 * two[0], two[1]]))
    assert regraft("adapter", "inspect", "both")["added_tokens"] == {"really": token, "even?": token + 1}
    trained = {*TrainedRows(first.folder.adapter).hashes, *TrainedRows(second.folder.adapter).hashes}
    assert set(TrainedRows(Path("both")).hashes) == trained
    regraft("merge", "both", "--out=merged")
    assert AutoTokenizer.from_pretrained("merged").encode("even?") == [token + 1]

    regraft("adapter", "resize", second.name, "--rank=9", "--out=grown")
    assert_same_function(with_adapter(base, Path("grown")), with_adapter(base, second.folder.adapter), token + 2)
    metadata = json.loads(Path("grown/regraft.json").read_text())
    assert (metadata["origin"], metadata["prompt_format"]["task"]) == (None, "completion")

    other = train(plan(parity_rows(6), model__new_tokens="even?"))
    assert f"as id {token}" in regraft("adapter", "combine", first.name, other.name, "--out=clash", status=2)
    assert "above 0" in regraft("adapter", "combine", first.name, second.name, "--weights=1,-1", "--out=x", status=2)


def test_a_combination_has_the_first_chat_template_and_tells_of_another_base(regraft, base, tmp_path, caplog):
    wider = byte_tokenizer(chat_template="{{ messages }}")
    wider.add_tokens(["really"])
    byte_tokenizer().save_pretrained(random_adapter(base, "a"))
    wider.save_pretrained(random_adapter(save_base(tmp_path / "other"), "b"))
    regraft("adapter", "combine", "a", "b", "--out=both")
    tokenizer = AutoTokenizer.from_pretrained("both")
    assert (len(tokenizer), tokenizer.chat_template) == (len(wider), byte_tokenizer().chat_template)
    assert "b has another base than a" in caplog.text


def test_dora_and_whole_modules_grow_exactly(regraft, base):
    adapter = random_adapter(base, "adapter", use_dora=True, modules_to_save=["norm"])
    regraft("adapter", "resize", adapter, "--rank=8", "--out=grown")
    assert_same_updates(dense_updates(base, "grown"), dense_updates(base, adapter))


def test_inspect_shows_widths_ranks_and_the_spectrum(regraft, tmp_path, capsys):
    base = save_base(tmp_path / "base", "gpt2", n_layer=3)
    adapter = random_adapter(
        base, "a", target_modules=["c_fc"], layers_to_transform=[0, 2], rank_pattern={"2.mlp.c_fc": 2}
    )
    found = regraft("adapter", "inspect", adapter, "--plot=plots/spectrum.png")
    assert (found["base"], found["targets"], found["layers"]) == (str(base), ["mlp.c_fc"], [0, 2])
    assert [(one["inputs"], one["outputs"], one["rank"]) for one in found["modules"]] == [(32, 128, 4), (32, 128, 2)]
    assert found["parameters"] == 6 * (32 + 128)
    for module, update in zip(found["modules"], dense_updates(base, adapter).values(), strict=True):
        assert module["singular_values"] == pytest.approx(torch.linalg.svdvals(update)[: module["rank"]].tolist())
    assert Path("plots/spectrum.png").read_bytes().startswith(b"\x89PNG")
    assert main(["adapter", "inspect", "a"]) == main(["adapter", "resize", "a", "--rank=3", "--out=b"]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("Layers: 0,2", "2-4", "█", "transformer.h.0.mlp.c_fc the least"))


@pytest.mark.parametrize(
    ("settings", "words", "message"),
    [
        ({"use_dora": True}, "resize a --rank=2", "cannot be shrunk, because it is a DoRA adapter"),
        ({"use_dora": True}, "combine a a", "cannot be combined, because it is a DoRA adapter"),
        ({"modules_to_save": ["norm"]}, "combine a a", "it holds whole modules"),
        ({"init_lora_weights": "olora"}, "resize a --rank=8", "its start, olora, changes the base's weights"),
        ({"lora_bias": True}, "resize a --rank=8", "it trains biases"),
        ({}, "resize a", "Give a --rank, an --energy or both"),
        ({}, "resize a --rank=0", "'0' is not a rank"),
        ({}, "resize a --energy=99", "'99' is not a share"),
        ({}, "resize nowhere --rank=2", "'nowhere' is no folder and no run"),
        ({}, "combine a a --weights=1", "2 adapters and 1 weights"),
        ({}, "combine a a --weights=1,nan", "is not a list"),
        ({}, "combine a a --rank=2", "use --method svd"),
        ({}, "combine a a --method=svd", "needs a --rank"),
        ({}, "combine a a --density=0.5", "is for the methods ties and dare"),
        ({}, "combine a a --method=ties --weights=1,-1", "must be above 0"),
    ],
)
def test_a_tool_refuses_what_it_cannot_do_right(regraft, base, settings, words, message):
    random_adapter(base, "a", **settings)
    assert message in regraft("adapter", *words.split(), "--out=out", status=2)
    assert not Path("out").exists()


def test_stacked_experts_other_bases_and_damaged_files_are_refused(regraft, base, tmp_path):
    random_adapter(save_base(tmp_path / "moe", "mixtral", num_local_experts=4), "experts")
    assert "stacked experts" in regraft("adapter", "resize", "experts", "--rank=8", "--out=out", status=2)
    adapter, _ = random_adapter(base, "a"), random_adapter(save_base(tmp_path / "other", intermediate_size=48), "b")
    message = regraft("adapter", "combine", "a", "b", "--out=out", status=2)
    assert "layers.0.mlp.down_proj has the outputs and inputs (32, 64) in a, but (32, 48) in b" in message
    weights, name = weights_of(adapter), "base_model.model.model.layers.1.mlp.up_proj.lora_A.weight"
    for spoilt, problem in (
        (weights | {name: weights[name] / 0}, "not finite"),
        (weights | {name: weights[name][:2].clone()}, "of the rank 4"),
        ({key: tensor for key, tensor in weights.items() if key != name}, "only one of A and B"),
    ):
        save_file(spoilt, "a/adapter_model.safetensors")
        assert problem in regraft("adapter", "inspect", "a", status=2)
    os.truncate("a/adapter_model.safetensors", 100)
    assert "is damaged" in regraft("adapter", "inspect", "a", status=2)
    Path("b/adapter_config.json").write_text(json.dumps(settings_of("b") | {"lora_alpha": "16"}))
    assert "lora_alpha as '16'" in regraft("adapter", "inspect", "b", status=2)


def test_no_tool_writes_into_its_input_or_over_anything(regraft, base, tmp_path):
    adapter = random_adapter(base, "a")
    before = fingerprint(adapter)
    for out in ("a", "a/small", ".", "config.json", base):
        Path("config.json").write_text("mine")
        assert "Name a" in regraft("adapter", "resize", "a", "--rank=2", "--out", out, status=2)
    assert "never changed" in regraft("adapter", "export", "a", "--out=a/adapter_model.safetensors", status=2)
    assert (fingerprint(adapter), Path("config.json").read_text()) == (before, "mine")


def test_an_export_for_vllm_has_one_rank_and_one_scale(regraft, base):
    adapter = random_adapter(base, "a", rank_pattern={"q_proj": 12}, alpha_pattern={"v_proj": 3})
    assert "--max-lora-rank 16" in regraft("export", adapter, "--adapter", "--out=out")["serve_command"]
    assert (settings_of("out")["rank_pattern"], settings_of("out")["alpha_pattern"]) == ({}, {})
    assert_same_updates(dense_updates(base, "out"), dense_updates(base, adapter))
