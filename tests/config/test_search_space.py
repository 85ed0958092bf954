"""Search spaces as users write them, and the names of their trials."""

import json
from pathlib import Path

import pytest

from regraft import InputError, load_config
from regraft.config.loading import config_to_deploy, load_deployed_config
from regraft.config.search_space import Range, sweep_space, tune_space, with_choices
from regraft.search.trials import as_sections, name_of, write_layer

ZERO = "train.deepspeed.zero_optimization"


def written(text, **overrides):
    Path("search.yaml").write_text(f"model: {{base: org/model}}\ndata: {{train: rows.csv}}\n{text}")
    return load_config("search.yaml", overrides)


def names(space):
    return [name_of(choices, space) for choices in space.grid()]


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("sweep: {space: {train.lr: [1e-4, 1e-3], lora.rank: [8, 16]}}", {}),
        ("sweep:\n  space:\n    train: {lr: [1e-4, 1e-3]}\n    lora: {rank: [8, 16, 8]}", {}),
        ("sweep.space.train.lr: [1e-4, 1e-3]\nsweep.space.lora.rank: [8, 16]", {}),
        ("", {"sweep.space.train.lr": "[1e-4,1e-3]", "sweep.space.lora.rank": [8, 16]}),
        (
            "sweep: {space: {seed: [1, 2], train: {lr: [1, 2]}}}",
            {"sweep.space.seed": "null", "sweep.space": "{train.lr: [1e-4, 1e-3], lora.rank: [8, 16]}"},
        ),
    ],
)
def test_every_way_to_write_a_space_gives_the_same_trials(text, overrides):
    assert names(sweep_space(written(text, **overrides))) == [
        *("rank=8,lr=0.0001", "rank=16,lr=0.0001", "rank=8,lr=0.001", "rank=16,lr=0.001")
    ]


def test_names_do_not_depend_on_the_order_of_the_keys():
    one, other = (
        sweep_space(written(f"sweep.space: {{{text}}}"))
        for text in ("seed: [1, 2], lora.rank: [4, 8]", "lora.rank: [4, 8], seed: [1, 2]")
    )
    assert sorted(names(one)) == sorted(names(other))


def test_a_reference_leaves_the_types_of_the_choices_beside_it():
    text = """sweep.space:
      data.chat_template_args.thinks: [false, "${THINKS:-true}"]
      train.lr: {low: 1e-5, high: "${HIGHEST:-0.1}"}
      train.warmup_steps: {low: 0, high: 1e2}"""
    thinks, lr, warmup = sweep_space(written(text)).axes.values()
    assert (thinks, lr, repr(warmup.high)) == ([False, True], Range(low=1e-5, high=0.1), "100")


def test_a_list_that_is_a_value_is_no_axis():
    text = (
        "sweep: {space: {train.betas: [0.8, 0.9], lora.targets: [q_proj, v_proj], lora.layers: [0, 1], seed: [1, 2]}}"
    )
    config = written(text)
    space = sweep_space(config)
    assert names(space) == ["seed=1", "seed=2"]
    chosen = with_choices(config, space.grid()[1])
    assert (chosen.train.betas, chosen.lora.targets, chosen.seed) == ((0.8, 0.9), ["q_proj", "v_proj"], 2)


def test_a_list_of_lists_is_an_axis():
    text = "sweep: {space: {train.betas: [[0.8, 0.9], [0.9, 0.95]], lora.targets: [all-linear, [q_proj, v_proj]]}}"
    assert names(sweep_space(written(text))) == [
        *("targets=all-linear,betas=0.8+0.9", "targets=q_proj+v_proj,betas=0.8+0.9"),
        *("targets=all-linear,betas=0.9+0.95", "targets=q_proj+v_proj,betas=0.9+0.95"),
    ]


def test_lists_in_deepspeeds_json_are_axes_except_those_that_are_values():
    zero = {"stage": [1, 3], "offload_param": [None, {"device": "cpu"}], "leaf_module": {"names": ["a", "b"]}}
    Path("ds.json").write_text(
        json.dumps({"optimizer": {"params": {"betas": [0.9, 0.999]}}, "zero_optimization": zero})
    )
    space = tune_space(written("train: {deepspeed: ds.json}"))
    assert names(space) == ["zero=1", "zero=1,offload_param=cpu", "zero=3", "zero=3,offload_param=cpu"]


def test_near_numbers_get_distinct_names_in_a_stable_order():
    sizes = "[5.04e8, 5.01e8, 500000000, 500000001, null]"
    assert names(tune_space(written(f"tune.space.{ZERO}.reduce_bucket_size: {sizes}"))) == [
        *("reduce_bucket=5.04e8", "reduce_bucket=5.01e8", "reduce_bucket=5e8", "reduce_bucket=500000001", "defaults")
    ]


def test_choices_that_read_alike_get_distinct_short_names_that_are_safe_in_a_path():
    prompts = [
        "Q: {text}\n",
        "Q {text}",
        "../{text}'",
        "x" * 500 + "{text}",
        "x" * 500 + " {text}",
        "{text}?",
        "é{text}",
    ]
    space = sweep_space(written("", **{"sweep.space.data.prompt": prompts, "sweep.space.data.completion": "{label}"}))
    assert len(set(names(space))) == len(prompts)
    assert all(len(name) < 40 and not set("/'\" \n") & set(name) for name in names(space))


def test_a_range_is_of_whole_numbers_only_where_the_key_takes_no_others():
    axes = sweep_space(written("sweep.space: {lora.alpha: {low: 8, high: 64}, lora.rank: {low: 4, high: 64}}")).axes
    assert axes["lora.rank"] == Range(low=4, high=64)
    assert (type(axes["lora.alpha"].low), type(axes["lora.rank"].low)) == (float, int)


def test_a_choice_from_the_environment_stays_a_reference_and_a_path_starts_at_its_file(monkeypatch, tmp_path):
    monkeypatch.setenv("OTHER", "org/private-name")
    config = written('sweep: {space: {model.base: [./small, "${OTHER}"]}}')
    first, second = sweep_space(config).grid()
    assert with_choices(config, first).model.base == str(tmp_path / "small")
    assert with_choices(config, second).model.base == "org/private-name"
    assert "private" not in json.dumps([with_choices(config, second).shareable(), second, names(sweep_space(config))])
    deployed = config_to_deploy("search.yaml", {})
    assert deployed.local_paths["sweep.space.model.base"] == str(tmp_path / "small")
    assert sweep_space(load_deployed_config(deployed.content, [], {})).grid() == [first, second]


def test_a_winners_file_gives_the_config_that_its_trial_had():
    space = {"train.lr": [1e-5, 1e-4], "data.system": ["no", "007"], "lora.ranks": [{"layers.0.q_proj": 2}, {}]}
    config = written("lora: {ranks: {v_proj: 4}}", **{"sweep.space": space})
    for choices in sweep_space(config).grid():
        write_layer(Path("best.yaml"), as_sections(choices), "A winner")
        layered = load_config(["search.yaml", "best.yaml"], {"sweep.space": space})
        assert layered.model_dump() == with_choices(config, choices).model_dump()


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("sweep", "", "sweep.space leaves nothing to search. Give a key choices"),
        ("sweep", "sweep.space: {train.lr: [1e-3]}", "leaves nothing to search"),
        ("sweep", "sweep.space: {train.lr: []}", "train.lr has no choices"),
        ("sweep", "sweep.space: {lora.targets: [q_proj, v_proj]}", "One list is one value of lora.targets"),
        ("sweep", "sweep.space: {train.rl: [1, 2]}", "line 3: unknown key 'train.rl'"),
        ("sweep", "sweep.space: {train: [1, 2]}", "is a section"),
        ("sweep", "sweep.space: {lora.rank: [8, -1]}", "lora.rank cannot be"),
        ("sweep", "sweep.space: {lora.rank: {low: 1.5, high: 8}}", "lora.rank cannot be"),
        ("sweep", "sweep.space: {train.lr: {low: 0, high: 1, log: true}}", "is no range"),
        ("sweep", "sweep.space: {train.lr: {low: 1e-4, hihg: 1}}", "is no range"),
        ("sweep", "sweep.space: {train.lr: {min: 1, max: 2}, seed: [1, 2]}", "is no range"),
        ("sweep", "sweep.space: {train.betas: {low: 0.1, high: 0.9}}", "takes a list, and so no range"),
        ("sweep", f"sweep.space: {{data.system: [a, hf_{'x' * 34}]}}", "holds a secret"),
        ("sweep", "sweep.space: {data.eval_fraction: [0.1, 0.2]}", "would change the rows"),
        ("sweep", "sweep.space: {gate.min_gain: [0, 1]}", "does not change the model"),
        ("sweep", "sweep.space: {train.zero: [0, 1]}", "'regraft tune' searches for speed"),
        ("sweep", "train: {lr: [1e-4, 1e-3]}", "Choices to search go under sweep.space"),
        ("tune", "tune.space: {train.batch_size: [8, 16]}", "not among the settings that change only speed"),
        ("tune", f"tune.space: {{{ZERO}.zero_quantized_gradients: [true, false]}}", "change only speed"),
        ("tune", "tune.space: {train.zero: 2}", "tune.space leaves nothing to search"),
        ("tune", "tune.space: {train.zero: [2, 4]}", "train.zero cannot be"),
        ("tune", "tune.space: {train.zero: {low: 0, high: 3}}", "List its values"),
    ],
)
def test_a_wrong_space_is_refused_before_any_model_is_looked_for(regraft, command, text, message):
    Path("search.yaml").write_text(f"model: {{base: ./nowhere}}\ndata: {{train: rows.csv}}\n{text}")
    assert message in " ".join(regraft(command, "search.yaml", status=2).split())


def test_lists_in_deepspeeds_json_need_a_search(plan):
    lists = {"zero_optimization": {"stage": [1, 2]}}
    with pytest.raises(InputError, match=r"stage is a list\. Choose one value, or have 'regraft tune'"):
        plan(train__deepspeed=lists)
