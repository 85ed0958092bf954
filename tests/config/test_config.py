import json
from pathlib import Path

import pytest
import yaml

from regraft import InputError, load_config

MINIMAL = "model: {base: org/model}\ndata: {train: /data/train.csv}\n"


def load(text="", **overrides):
    Path("minimal.yaml").write_text(MINIMAL)
    Path("layer.yaml").write_text(text)
    return load_config(["minimal.yaml", "layer.yaml"], overrides)


def test_later_files_and_then_overrides_win_key_by_key():
    Path("one.yaml").write_text(MINIMAL + "lora: {rank: 4, alpha: 5, dropout: 0.5, targets: [a, b]}")
    Path("two.yaml").write_text("lora: {rank: 6, alpha: 7, targets: [c]}")
    lora = load_config(["one.yaml", "two.yaml"], {"lora.rank": "8"}).lora
    assert (lora.rank, lora.alpha, lora.dropout, lora.targets) == (8, 7, 0.5, ["c"])


def test_exponents_are_floats_also_inside_deepspeed_settings():
    train = load("train: {lr: 1e-4, deepspeed: {zero_optimization: {reduce_bucket_size: 5e8}, tag: '1e3'}}").train
    assert train.lr == 1e-4
    assert train.deepspeed == {"zero_optimization": {"reduce_bucket_size": 5e8}, "tag": "1e3"}


def test_a_deepspeed_file_is_read_in_and_can_be_overridden():
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": 1, "overlap_comm": True}}))
    config = load("train: {deepspeed: ds.json}", **{"train.deepspeed.zero_optimization.stage": "2"})
    assert config.train.deepspeed == {"zero_optimization": {"stage": 2, "overlap_comm": True}}


def test_text_fields_keep_what_was_written():
    config = load("name: 007\nmodel: {new_tokens: [yes, no, 1.10]}")
    assert (config.name, config.model.new_tokens) == ("007", ["yes", "no", "1.10"])


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("model.base", "org/m-0.5B", "org/m-0.5B"),
        ("data.system", "a=b", "a=b"),
        ("data.system", "false", "false"),
        ("data.system", "null", None),
        ("data.text", "{title}: {body}", "{title}: {body}"),
        ("data.train", "/a.yaml", "/a.yaml"),
        ("data.train", "[/a.csv, {path: /b.csv, weight: 2}]", ["/a.csv", {"path": "/b.csv", "weight": 2.0}]),
        ("data.chat_template_args", "{enable_thinking: false}", {"enable_thinking": False}),
        ("model.trust_remote_code", "false", False),
        ("train.lr", "1e-4", 1e-4),
        ("train.zero", "2", 2),
        ("train.zero", "auto", "auto"),
        ("train.betas", "0.8,0.9", [0.8, 0.9]),
        ("lora.targets", "q_proj,v_proj", ["q_proj", "v_proj"]),
        ("model.new_tokens", '["<a>", "<b>"]', ["<a>", "<b>"]),
        ("merge.dtype", "bfloat16", "bf16"),
    ],
)
def test_an_override_is_read_by_its_fields_type(key, text, expected):
    section, name = key.split(".")
    value = load(**{key: text}).model_dump(mode="json")[section][name]
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("train.epoch", "train.epochs"),
        ("train.learning_rate", "train.lr"),
        ("lr", "train.lr"),
        ("trian.batch_size", "train.batch_size"),
        ("lora.target_modules", "lora.targets"),
    ],
)
def test_an_unknown_key_names_the_nearest(key, nearest):
    with pytest.raises(InputError, match=f"unknown key '{key}'. Did you mean '{nearest}'"):
        load(**{key: "1"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lora:\n  rnak: 4", r"layer.yaml line 2: unknown key 'lora.rnak'. Did you mean 'lora.rank'"),
        ("lora:\n\n  rank: 0", r"layer.yaml line 3: lora.rank cannot be .*greater than 0"),
        ("lora: {rank: true}", r"lora.rank cannot be .*integer"),
        ("train: {lr: fast}", r"train.lr cannot be .*number or be 'auto'"),
        ("train: {lr: nan}", r"train.lr cannot be .*finite"),
        ("train: 5", r"train cannot be .*section"),
        ("data:\n  text: {body}", r"line 2: data.text .*quotes"),
        ("data: {prompt: x}", r"data.prompt and data.completion go together"),
        ("data: {train: [{path: a.csv, wieght: 2}]}", r"Did you mean 'weight'"),
        ("data: {train: [{path: a.csv, weight: -2}]}", r"greater than 0"),
        ("evaluate: {metrics: [blue]}", r"line 1: 'blue' is no metric. Did you mean 'bleu'"),
        ("evaluate: {sets: {a: {path: a.csv, metric: x}}}", r"Did you mean 'evaluate.sets.a.metrics'"),
        ("evaluate: {sets: {a: {limit: 5}}}", r"evaluate.sets.a.path is not set"),
        ("evaluate: {sets: {a: {path: a.csv, limit: 0}}}", r"line 1: evaluate.sets.a.limit cannot be .*greater than 0"),
        ("evaluate: {sets: {a: {path: a.csv, prompt: x}}}", r"evaluate.sets.a.prompt and .* go together"),
        ("evaluate: {sets: {../a: a.csv}}", r"'../a' cannot be a name"),
        ("evaluate: {templates: {ask: x}, template: asks}", r"Did you mean 'ask'"),
        ("gate: {guards: [{metric: loss}]}", r"has no limit"),
        ("gate: {guards: [{metric: loss, flor: 1}]}", r"A guard has no key 'flor'. Did you mean 'floor'"),
        ("gate: {guards: [{metric: loss, floor: 1, set: a}]}", r"evaluate.sets has no 'a'"),
        ("gate: {confidence: 95}", r"gate.confidence cannot be .*0.999"),
        ("data: {eval: a.csv, split_by_date: day}", r"both choose the evaluation rows"),
        ("name: ../elsewhere", r"name cannot be .*letters"),
        ("seed: 1\nseed: 2", r"line 2: .*'seed' is given twice"),
        ("train:\n\tlr: 1", r"layer.yaml line 2: not valid YAML"),
        ("- a\n- b", r"layer.yaml is not a config"),
        ("name: ${REGRAFT_UNSET}", r"line 1: name needs the environment variable REGRAFT_UNSET"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_remedy(text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_a_missing_key_or_file_is_named():
    with pytest.raises(InputError, match=r"model.base is not set.*--model.base="):
        load_config([], {"data.train": "a.csv"})
    with pytest.raises(InputError, match=r"data.train is not set"):
        load_config([], {"model.base": "a/b"})
    with pytest.raises(InputError, match=r"Cannot read the config file nowhere.yaml"):
        load_config("nowhere.yaml")


def test_paths_are_relative_to_the_file_that_names_them(tmp_path):
    (tmp_path / "sub" / "model").mkdir(parents=True)
    Path("sub/config.yaml").write_text("model: {base: model}\ndata: {train: [a.csv, 's3://bucket/b.csv']}")
    config = load_config("sub/config.yaml", {"data.eval": "test.csv"})
    assert config.model.base == str(tmp_path / "sub/model")
    assert config.data.train == [str(tmp_path / "sub/a.csv"), "s3://bucket/b.csv"]
    assert config.data.eval == str(tmp_path / "test.csv")


def test_sets_and_templates_are_layered_by_name(tmp_path):
    text = "evaluate:\n  sets: {a: a.csv, b: b.csv, c: {path: c.csv, prompt: 'https://x/?q={q}', completion: '{a}'}}"
    overrides = {"sets.a.limit": "5", "sets.b": "null", "templates.ask": "{text}?"}
    config = load(text, **{f"evaluate.{key}": value for key, value in overrides.items()})
    sets = config.evaluate.sets
    assert (list(sets), sets["a"].path, sets["a"].limit) == (["a", "c"], str(tmp_path / "a.csv"), 5)
    assert config.evaluate.templates == {"ask": "{text}?"}
    Path("saved.yaml").write_text(yaml.safe_dump(config.shareable()))
    assert load_config("saved.yaml").model_dump() == config.model_dump()


def test_environment_text_stays_a_reference_and_the_saved_config_loads_again(monkeypatch):
    monkeypatch.setenv("SIGNATURE", "abc")
    monkeypatch.setenv("RATE", "3e-4")
    config = load(
        "data: {eval: 'https://host/a.csv?sig=${SIGNATURE}', system: 'Pay $${RATE}', text: 'https://shop/?q={q}'}\n"
        "train:\n  lr: ${RATE}\n  batch_size: ${REGRAFT_UNSET:-3}"
    )
    assert (config.data.eval, config.data.system) == ("https://host/a.csv?sig=abc", "Pay ${RATE}")
    assert (config.train.lr, config.train.batch_size) == (3e-4, 3)
    assert config.shareable()["data"]["eval"] == "https://host/a.csv?sig=${SIGNATURE}"
    Path("saved.yaml").write_text(yaml.safe_dump(config.shareable()))
    assert load_config("saved.yaml").model_dump() == config.model_dump()
