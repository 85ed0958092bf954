"""`lora.continue_from` and `lora.stack_on`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft import InputError, load_config
from regraft.lora.files import read_start
from regraft.lora.jobs import ensure_initial_adapter
from regraft.models.metadata import TrainedRows
from regraft.registry.versions import Event, RegistryState, Version
from regraft.runs.run import ensure_merged
from regraft.runs.validation import RunInputs
from regraft.training.checkpoints import read_history

from reference import (
    assert_matches_plain_training,
    assert_same_function,
    assert_same_updates,
    assert_same_weights,
    dense_updates,
    fingerprint,
    forget_after,
    random_adapter,
    truncated,
    weights_of,
    with_adapter,
)
from tiny import byte_tokenizer, parity_rows, save_base, write_jsonl

LENIENT = {"gate.min_gain": -9, "evaluate.metrics": "loss"}
"""After a few steps a model's answers may not end yet, so none are generated."""
TOKENS = len(byte_tokenizer())
ROWS = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"


@pytest.fixture
def start_of(plan, inline_jobs):
    def create(**overrides):
        run = plan(**overrides)
        ensure_initial_adapter(run.adapter_job)
        return run.folder.initial_adapter

    return create


def added(*updates):
    return {name: sum(one.get(name, 0) for one in updates) for own in updates for name in own}


@pytest.mark.parametrize(("family", "first"), [("llama", "q_proj"), ("gpt2", "c_attn")])
@pytest.mark.parametrize("rslora", [False, True])
def test_a_continued_adapter_is_resized_to_the_config(start_of, tmp_path, family, first, rslora):
    base = save_base(tmp_path / "base", family)
    parent = random_adapter(base, "parent", target_modules=[first], use_rslora=rslora, lora_alpha=3)
    before, common = fingerprint(parent), {"model__base": base, "lora__continue_from": "parent"}
    whole = dense_updates(base, parent)
    for changes in ({}, {"lora__rank": 9, "lora__alpha": 5}, {"lora__rank": 5, "lora__rslora": True}):
        assert_same_updates(dense_updates(base, start_of(**common, **changes)), whole)
    shrunk = start_of(**common, lora__rank=2)
    assert_same_updates(dense_updates(base, shrunk), {name: truncated(one, 2) for name, one in whole.items()})
    assert [(kept.rank_before, kept.rank, kept.energy < 1) for kept in read_start(shrunk).kept.values()] == 2 * [
        (4, 2, True)
    ]
    assert fingerprint(parent) == before


def test_targets_that_are_dropped_are_reported(start_of, base, caplog):
    whole = dense_updates(base, random_adapter(base, "parent", target_modules=["q_proj", "v_proj"]))
    start = start_of(lora__continue_from="parent", lora__targets="v_proj,up_proj")
    assert_same_updates(dense_updates(base, start), {name: one for name, one in whole.items() if "v_proj" in name})
    assert read_start(start).kept["model.layers.1.self_attn.q_proj"].energy == 0
    assert "2 continued modules are no longer targets" in caplog.text


@pytest.mark.parametrize("tied", [False, True])
def test_a_grown_adapter_keeps_its_tokens_gains_more_and_learns_in_every_direction(plan, train, tmp_path, tied):
    base = save_base(tmp_path / "base", tie_word_embeddings=tied)
    parent = train(plan(parity_rows(9, start=40), model__base=base, model__new_tokens="really")).folder.adapter
    run = train(plan(model__base=base, lora__continue_from=parent, lora__rank=8, model__new_tokens="even?"))
    start = run.folder.initial_adapter
    assert_same_function(with_adapter(base, start), with_adapter(base, parent), TOKENS + 1, tolerance=1e-5)
    assert torch.equal(weights_of(start)[ROWS][:1], weights_of(parent)[ROWS])
    assert_matches_plain_training(run)
    assert (weights_of(run.folder.adapter)[ROWS] != weights_of(start)[ROWS]).any(dim=1).tolist() == [True, True]
    update = dense_updates(base, run.folder.adapter)["model.layers.0.self_attn.q_proj.weight"]
    assert torch.linalg.matrix_rank(update, rtol=1e-4) == 8
    ensure_merged(run)
    assert AutoTokenizer.from_pretrained(run.folder.merged).encode("reallyeven?") == [TOKENS, TOKENS + 1]
    assert {*TrainedRows(parent).hashes} < {*TrainedRows(run.folder.merged).hashes}


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"lora__dora": True}, {"lora__dora": True, "lora__rank": 6}),
        ({}, {"lora__dora": True}),
        ({"lora__init": "pissa"}, {"lora__init": "pissa"}),
        ({"lora__init": "pissa", "lora__targets": "q_proj"}, {"lora__init": "pissa", "lora__rank": 6}),
        ({"lora__whole_modules": "lm_head,norm"}, {"model__new_tokens": "really"}),
        ({"model__new_tokens": "really"}, {"lora__whole_modules": "all"}),
        ({"lora__whole_modules": "all"}, {"lora__whole_modules": "all", "model__new_tokens": "really"}),
    ],
)
def test_every_method_goes_on_from_the_same_function(plan, train, tmp_path, first, then):
    base = save_base(tmp_path / "base", tie_word_embeddings=True)
    parent = train(plan(model__base=base, **first)).folder.adapter
    run = train(plan(model__base=base, lora__continue_from=parent, **then))
    assert_same_function(with_adapter(base, run.folder.initial_adapter), with_adapter(base, parent), TOKENS)
    ensure_merged(run)


def test_shrinking_a_pissa_adapter_truncates_its_change_and_not_the_base(plan, train, start_of, base):
    parent = train(plan(lora__init="pissa")).folder.adapter
    shrunk = start_of(lora__continue_from=parent, lora__init="pissa", lora__rank=2)
    expected = {name: truncated(one, 2) for name, one in dense_updates(base, parent).items()}
    assert_same_updates(dense_updates(base, shrunk), expected, tolerance=1e-5)


def test_stacked_experts_continue_as_they_are_or_not_at_all(plan, train, start_of, tmp_path):
    base = save_base(tmp_path / "base", "mixtral", num_local_experts=4)
    train(plan(model__base=base, train__max_steps=1, lora__ranks="{k_proj: 2, layers.0.self_attn.k_proj: 6}"))
    parent = train(plan(model__base=base)).folder.adapter
    assert_same_weights(weights_of(start_of(model__base=base, lora__continue_from=parent)), weights_of(parent), 0)
    for settings in (
        {"lora__continue_from": parent, "lora__rank": 8},
        {"lora__stack_on": parent},
        {"lora__init": "pissa"},
        {"lora__continue_from": parent, "lora__whole_modules": "all"},
    ):
        with pytest.raises(InputError, match="stacked experts"):
            start_of(model__base=base, **settings)


@pytest.mark.parametrize(("family", "target"), [("llama", "q_proj"), ("gpt2", "c_attn")])
def test_a_stack_trains_as_on_the_merged_base_and_merges_from_the_run_folder_alone(
    plan, train, regraft, tmp_path, family, target
):
    base = save_base(tmp_path / "base", family)
    first = train(plan(parity_rows(9, start=40), model__base=base, model__new_tokens="really"))
    ensure_merged(first)
    common = {"model__new_tokens": "even?", "lora__targets": target, "lora__rank": 3, "train__save_every": 3}
    twin = train(plan(model__base=first.folder.merged, **common))
    ensure_merged(twin)
    expected = AutoModelForCausalLM.from_pretrained(twin.folder.merged)
    run = train(plan(model__base=base, lora__stack_on=first.name, **common))
    losses = [[step.loss for step in read_history(one.folder.history)] for one in (run, twin)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)

    unbroken = weights_of(run.folder.adapter)
    forget_after(run, 3)
    assert_same_weights(weights_of(train(run).folder.adapter), unbroken, tolerance=0)
    shutil.move(run.folder.root, "moved")
    shutil.rmtree("home")
    regraft("merge", "moved", "--out=out")
    assert_same_function(AutoModelForCausalLM.from_pretrained("out"), expected, TOKENS + 2)
    assert [one["title"] for one in regraft("adapter", "inspect", "moved")["parents"]["stack"]] == [first.name]


def test_a_stack_under_zero_3_gives_the_same_weights(plan, train, base):
    random_adapter(base, "a", target_modules=["up_proj", "lm_head"])
    run = train(plan(lora__stack_on="a"))
    on_one_rank = weights_of(run.folder.adapter)
    forget_after(run, 0)
    assert_same_weights(
        weights_of(train(plan(lora__stack_on="a", train__ranks=2, train__zero=3)).folder.adapter), on_one_rank
    )


def test_no_adapter_of_a_stack_counts_twice(plan, train, start_of, base, caplog):
    a, b = (dense_updates(base, random_adapter(base, name, seed, r=2)) for seed, name in enumerate("ab"))
    on_a = train(plan(lora__stack_on="a")).folder.adapter
    whole = dense_updates(base, on_a)
    for settings in (
        {"lora__stack_on": f"a,{on_a}"},
        {"lora__stack_on": f"{on_a},a,a"},
        {"lora__continue_from": on_a},
        {"lora__continue_from": on_a, "lora__stack_on": "a"},
    ):
        assert_same_updates(dense_updates(base, start_of(**settings)), whole)
    replaced = start_of(lora__continue_from=on_a, lora__stack_on="b")
    assert_same_updates(dense_updates(base, replaced), added(whole, b, {name: -one for name, one in a.items()}))
    assert "lora.stack_on replaces that" in caplog.text
    with pytest.raises(InputError, match="would count twice"):
        start_of(lora__continue_from="a", lora__stack_on=on_a)


@pytest.mark.parametrize(
    ("parent", "settings", "message"),
    [
        ({"use_dora": True}, {"lora__continue_from": "a"}, "Set lora.dora: true"),
        ({"use_dora": True}, {"lora__continue_from": "a", "lora__dora": True, "lora__rank": 2}, "cannot be shrunk"),
        ({"use_dora": True}, {"lora__stack_on": "a"}, "cannot be stacked on, because it is a DoRA"),
        ({}, {"lora__stack_on": "a", "model__quantization": "nf4"}, "4 bits cannot hold"),
        (
            {"target_modules": ["lm_head"]},
            {"lora__stack_on": "a", "model__new_tokens": "really"},
            "rules out token rows",
        ),
        ({}, {"lora__continue_from": "./nowhere"}, "is no folder and no run"),
        ({}, {"lora__continue_from": "models:/other@challenger"}, "has no version of 'other'"),
        ({}, {"lora__stack_on": "models:/other@champion"}, "has no version of 'other'"),
    ],
)
def test_what_cannot_be_continued_or_stacked_is_refused(start_of, base, parent, settings, message):
    random_adapter(base, "a", **parent)
    with pytest.raises(InputError, match=message):
        start_of(**settings)


def test_a_whole_module_gets_each_stacked_update_once_in_any_order(plan, train, start_of, base):
    lora = dense_updates(base, random_adapter(base, "lora", target_modules=["up_proj"]))
    whole = dense_updates(base, random_adapter(base, "whole", target_modules=["q_proj"], modules_to_save=["up_proj"]))
    for settings in (
        {"lora__stack_on": "lora,whole"},
        {"lora__stack_on": "whole,lora"},
        {"lora__stack_on": "lora", "lora__continue_from": "whole"},
    ):
        assert_same_updates(dense_updates(base, start_of(**settings)), added(lora, whole))
    both = train(plan(lora__stack_on="lora,whole")).folder.adapter
    for settings in ({"lora__stack_on": f"lora,{both}"}, {"lora__stack_on": "lora,whole", "lora__continue_from": both}):
        assert_same_updates(dense_updates(base, start_of(**settings)), dense_updates(base, both))


def test_neither_full_fine_tuning_nor_4_bits_are_inherited_in_silence(plan, start_of, caplog):
    with pytest.raises(InputError, match="leaves LoRA nothing to adapt"):
        start_of(lora__continue_from=start_of(lora__whole_modules="all"))
    rounded = start_of(model__quantization="nf4")
    with pytest.raises(InputError, match="trained on a base rounded to 4 bits"):
        plan(lora__stack_on=rounded)
    plan(lora__continue_from=rounded)
    assert "had another model.quantization" in caplog.text


@pytest.mark.parametrize(
    ("settings", "detail"),
    [
        ({"target_modules": ["lm_head"]}, f"lm_head is {TOKENS + 9} x 32 in the adapter and {TOKENS} x 32 in the base"),
        ({"target_modules": ["embed_tokens"]}, f"embed_tokens is {TOKENS + 9} x 32 in the adapter"),
        ({"modules_to_save": ["lm_head"]}, f"lm_head is [{TOKENS + 9}, 32] in the adapter"),
        ({"trainable_token_indices": [TOKENS + 1]}, f"a row for token {TOKENS + 1}, and there are {TOKENS} tokens"),
    ],
)
def test_an_adapter_for_a_longer_table_is_refused(regraft, config_file, base, tmp_path, settings, detail):
    random_adapter(save_base(tmp_path / "long", padding=9), "a", **settings)
    assert detail in regraft("check", config_file, "--lora.stack_on=a", status=2)
    assert detail in regraft("merge", "a", "--base", base, "--out=out", status=2)


def test_only_the_latest_event_withdraws_a_version():
    def withdrawn(*happenings):
        events = [
            Event(number=number, time=0, action=action, version=version, replaced=replaced)
            for number, (action, version, replaced) in enumerate(happenings)
        ]
        unknown = {"name": "m", "source": "", "created": 0, "lineage": {}} | dict.fromkeys(
            ["model", "content", "beat", "mlflow_run_id"]
        )
        versions = {n: Version(number=n, events=[e for e in events if e.version == n], **unknown) for n in (1, 2, 3)}
        state = RegistryState(versions=versions, aliases={"champion": events[-1].version})
        return [number for number, version in versions.items() if state.is_withdrawn(version)]

    undone = ("promoted", 1, None), ("promoted", 2, 1), ("rolled back", 1, 2)
    assert withdrawn(*undone) == withdrawn(*undone, ("promoted", 3, 1)) == [2]
    assert withdrawn(*undone, ("promoted by hand", 2, 1), ("promoted", 3, 2)) == []


def test_an_adapter_for_another_base_is_refused_with_the_module_and_both_shapes(regraft, config_file, base, tmp_path):
    random_adapter(save_base(tmp_path / "narrow", intermediate_size=48), "narrow-adapter")
    random_adapter(save_base(tmp_path / "deep", num_hidden_layers=3), "deep-adapter")
    detail = "model.layers.0.mlp.down_proj is 32 x 48 in the adapter and 32 x 64 in the base"
    assert detail in regraft("check", config_file, "--lora.continue_from=narrow-adapter", status=2)
    assert detail in regraft("merge", "narrow-adapter", "--base", base, "--out=out", status=2)
    assert "only the adapter has model.layers.2" in regraft(
        "check", config_file, "--lora.stack_on=deep-adapter", status=2
    )


def test_a_parent_counts_by_its_content_and_its_path_by_the_file_that_names_it(plan, base, config_file, tmp_path):
    shutil.copytree(random_adapter(base, "a"), "elsewhere/copy")
    random_adapter(base, "b", seed=2)
    Path("elsewhere/more.yaml").write_text(yaml.safe_dump({"lora": {"continue_from": "copy", "stack_on": ["../b"]}}))
    layered, typed = (
        load_config([config_file, "elsewhere/more.yaml"]),
        plan(lora__continue_from="a", lora__stack_on="b"),
    )
    assert RunInputs(layered).request == RunInputs(typed.config).request
    others = [plan(), plan(lora__continue_from="a"), plan(lora__continue_from="b"), plan(lora__stack_on="a"), typed]
    assert len({run.id for run in others}) == len({RunInputs(run.config).request.key for run in others}) == 5


def test_a_schedule_continues_the_champion_and_never_its_own_output(
    retrain, on_server, regraft, tmp_path, monkeypatch, caplog
):
    champion = f"models:/{on_server}@champion"

    def night(rows, **more):
        monkeypatch.setenv("REGRAFT_HOME", str(tmp_path / f"worker-{len(list(tmp_path.glob('worker-*')))}"))
        write_jsonl(tmp_path / "train.jsonl", parity_rows(rows))
        result = retrain({"lora.continue_from": champion, "train.max_steps": 4, **LENIENT, **more})
        return result, (result["parents"]["continued"] or {}).get("title")

    first, parent = night(22, **{"model.new_tokens": "really"})
    assert (first["gate"]["version"], parent, "no champion yet" in caplog.text) == (1, None, True)
    second, parent = night(30, **{"lora.rank": 6})
    assert (second["gate"]["version"], parent) == (2, f"version 1 of {on_server}")
    assert second["metrics"]["candidate"]["loss"] < first["metrics"]["candidate"]["loss"]
    assert f"Continued from {parent}" in Path(second["run_dir"], "report.html").read_text()
    assert regraft("adapter", "inspect", champion)["added_tokens"] == {"really": TOKENS}

    assert night(30, **{"lora.rank": 6})[0]["skipped"]
    for change in ({"retrain.force": True}, {"gate.confidence": 0.9}):
        again, _ = night(30, **{"lora.rank": 6}, **change)
        assert (Path(again["run_dir"]).name, again["gate"]["outcome"]) == (Path(second["run_dir"]).name, "unchanged")
    assert regraft("status", on_server)["champion"]["version"] == 2


def test_a_registered_stack_needs_nothing_else_and_a_withdrawn_parent_is_given_up(
    retrain, on_server, regraft, plan, base, caplog
):
    champion, passing = f"models:/{on_server}@champion", LENIENT | {"train.max_steps": 3}
    retrain(passing)
    random_adapter(base, "a", target_modules=["q_proj"])
    stacked = retrain({"lora.stack_on": ["a", champion], **passing})
    expected = AutoModelForCausalLM.from_pretrained(stacked["merged_dir"])
    for folder in ("a", "home"):
        shutil.rmtree(folder)
    regraft("export", champion, "--adapter", "--out=folded")
    assert json.loads(Path("folded/adapter_config.json").read_text())["r"] == 12
    assert_same_function(with_adapter(base, Path("folded")), expected, TOKENS)

    retrain({"lora.continue_from": champion, "train.max_steps": 3, "gate.min_gain": 9})
    regraft("rollback", on_server)
    assert plan(lora__continue_from=champion, train__max_steps=3).parents.continued.title.startswith("version 1")
    assert "deleted or rolled back" in caplog.text
    regraft("promote", base, f"--name={on_server}")
    with pytest.raises(InputError, match="registered as a whole model"):
        plan(lora__continue_from=champion)
