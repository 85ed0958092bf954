"""Bad input that no other test gives. Each gets exit status 2, and a message that names its cause."""

import json
import shutil
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import save_file

from regraft import InputError, load_config
from regraft.cli.main import main
from regraft.data.feedback import Taught, as_a_document
from regraft.data.rows import RowError
from regraft.data.sources import DataFiles
from regraft.errors import TransientError
from regraft.runs.validation import RunInputs
from regraft.serving.requests import Chat, Feedback

from classifiers import kind_rows, pair_rows
from embedders import edit_json, topic_rows
from reference import random_adapter
from servers import free_port
from tiny import chat, save_base, write_jsonl

PAIR, CHAT = {"prompt": "a", "completion": "b"}, chat("a", "b")
ALPACA = {"instruction": "a", "output": "b"}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"task": "chats"}, "Did you mean 'chat'"),
        ({"data.prompt": "{a}", "data.completion": "{b}", "data.text": "{c}"}, "cannot be combined"),
        ({"data.train": {"sql": "select 1"}}, "Write a query as"),
        ({"embedding.in_context": True, "embedding.query_prompt": "a"}, "sets the query's prompt"),
        ({"embedding.mine_negatives": 2, "embedding.group_size": 1}, "no room for mined negatives"),
        ({"evaluate.templates": {"data": "{a}"}}, "use the name 'data' already"),
        ({"gate.guards": [{"floor": 1}]}, "have a value for 'metric'"),
    ],
)
def test_a_config_that_contradicts_itself(config_file, overrides, cause):
    with pytest.raises(InputError, match=cause):
        load_config(config_file, overrides)


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        (ALPACA | {"output": None}, {}, "'output' is null"),
        (ALPACA | {"history": ["a"]}, {}, "'history' must be a list of"),
        (CHAT | {"chat_template_kwargs": [1]}, {}, "must be an object"),
        (CHAT | {"tools": ["a"]}, {}, "list of function schemas"),
        (CHAT | {"tools": [{"toolSpec": "a"}]}, {}, "list of function schemas"),
        (chat([{"a": 1}], "b"), {}, "Give its content as a string"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "params": 1}]}]}, {}, "no 'arguments'"),
        ({"data": [PAIR] * 30}, {}, "the rows seem to be in its list"),
        (CHAT, {"data__chat_template": "{{ messages[0].content }}"}, "leaves out the assistant's messages"),
        ({"text": " "}, {}, "the text is empty"),
        ({"text": "a b"}, {"evaluate__templates": {"mine": "{text}"}}, "are prompts, but the task is 'text'"),
        (PAIR, {"data__id": "ticket"}, "data.id needs the column"),
        (PAIR, {"model__revision": "main"}, "is for hub models"),
        (PAIR, {"train__deepspeed": {"zero_optimization": 2}}, "must be a mapping"),
        (PAIR, {"train__deepspeed": {"zero_optimization": {"stage": 4}}}, "no ZeRO stage 4"),
        (PAIR, {"evaluate__sets": {"a": {"path": "rows.jsonl", "task": "embedding"}}}, "Remove the set"),
    ],
)
def test_a_language_models_rows_and_settings(plan, row, settings, cause):
    with pytest.raises(InputError, match=cause):
        plan([row], **settings)


def test_evaluation_rows_of_which_none_fits(plan, tmp_path):
    with pytest.raises(InputError, match=r"data\.eval: no rows are left"):
        plan(data__eval=write_jsonl(tmp_path / "empty.jsonl", [PAIR | {"completion": " "}]))
    with pytest.raises(InputError, match="no known layout"):
        plan(evaluate__sets={"a": str(write_jsonl(tmp_path / "odd.jsonl", [{"odd": 1}]))})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data__prompt": "always the same"}, "names no column"),
        ({"data__completion": "{category}"}, "needs the column 'category'"),
        ({"evaluate__templates": {"mine": "{text}"}}, "no effect on a classifier"),
        ({"evaluate__sets": {"a": {"path": "rows.jsonl", "task": "chat"}}}, "is a language model"),
    ],
)
def test_a_classifiers_settings(plan_classifier, settings, cause):
    with pytest.raises(InputError, match=cause):
        plan_classifier(**settings)


def test_an_embedders_rows_and_settings(plan_embedder, tmp_path):
    scored = {"sentence1": "a", "sentence2": "b", "score": 1}
    mixed = write_jsonl(tmp_path / "mixed.jsonl", [*topic_rows(2), scored])
    for settings, cause in [
        ({"data__eval": mixed}, "scored pairs and queries are mixed"),
        ({"data__eval": "rows.jsonl", "evaluate__templates": {"mine": "{query}"}}, r"evaluate\.templates"),
        ({"evaluate__sets": {"a": {"path": "rows.jsonl", "task": "chat"}}}, "is written for a la"),
    ]:
        with pytest.raises(InputError, match=cause):
            plan_embedder(**settings)


def test_a_models_damaged_files(regraft, base, encoder):
    def damaged(model, name, text):
        shutil.rmtree("copy", ignore_errors=True)
        shutil.copytree(model, "copy")
        Path("copy", name).unlink() if text is None else Path("copy", name).write_text(text)
        return regraft("predict", "./copy", "a", status=2)

    assert "is no list of modules" in damaged(encoder, "modules.json", "{")
    assert "which its modules.json names" in damaged(encoder, "1_Pooling/config.json", None)
    assert "regraft.json is damaged" in damaged(base, "regraft.json", "{")
    assert "does not hold a JSON object" in damaged(base, "generation_config.json", "[]")
    assert "has no eos_token" in damaged(base, "tokenizer_config.json", '{"tokenizer_class": "TokenizersBackend"}')
    assert "not a causal language model" in damaged(base, "config.json", '{"model_type": "t5"}')
    shutil.copytree(encoder, "chatty")
    edit_json(Path("chatty/sentence_bert_config.json"), modality_config={"message": {}})
    assert "through a chat template" in regraft("predict", "./chatty", "a", status=2)


def test_the_arguments_of_commands(regraft, base, encoder, config_file, tmp_path):
    Path("empty.txt").write_text("\n")
    Path("mine.parquet").write_text("no table")
    labels = ["--task=classification", f"--data.eval={write_jsonl(tmp_path / 'kinds.jsonl', kind_rows(3))}"]
    for words, cause in [
        (["predict", "", "a"], "name is empty"),
        (["predict", base, "a", "--max-new-tokens=0"], "no room for an answer"),
        (["predict", base, "--file=empty.txt"], "has no rows"),
        (["predict", base, "a", f"--base={base}"], "--base is for an adapter"),
        (["predict", encoder, " "], "the text is empty"),
        (["predict", encoder, "a", "--dimensions=0"], "leaves no vector"),
        (["predict", encoder, "a", "--dimensions=999"], "Ask for fewer"),
        (["predict", encoder, "a", "--out=vectors.csv"], "is to be a Parquet file"),
        (["predict", encoder, "a", "--out=mine.parquet"], "holds no vectors of regraft's"),
        (["predict", encoder, "a", "--out=empty.txt/a.parquet"], "cannot be written"),
        (["export", base, "--out="], "--out is empty"),
        (["export", "org/model", "--adapter", "--out=out"], "--adapter needs a run"),
        (["evaluate", base, "--data.train=train.jsonl", "--data.eval_fraction=0"], "holds out no rows"),
        (["evaluate", encoder, *labels], "Give each kind of model"),
        (["promote", base, "--name=a", "--task=classification"], "is no classifier of regraft's"),
        (["deploy", config_file, "--pool=a", "--job-variable=image"], "KEY=VALUE"),
        (["deploy", config_file, "--pool=a", "--data.chat_template=none.jinja"], "Name a Jinja file"),
        (["deploy", config_file, "--pool=a", "--data.train=null"], "data.train is not set"),
        (["init", "https://me:secret@127.0.0.1/a.csv"], "holds a secret"),
    ]:
        assert cause in " ".join(regraft(*words, status=2).split()), words


def test_a_classifier_is_asked_for_what_it_cannot_read(plan_classifier, train, regraft, tmp_path):
    run = train(plan_classifier(pair_rows(30), pair_rows(6, start=50), data__prompt=["{first}", "{second}"]))
    assert "needs the column 'second'" in regraft("predict", run.folder.root, '{"first": "a"}', status=2)
    assert "the text is empty" in regraft("predict", run.folder.root, '{"first": "", "second": ""}', status=2)
    other = [f"--data.eval={write_jsonl(tmp_path / 'kinds.jsonl', kind_rows(3))}", "--task=classification"]
    assert "the format that it was trained on" in regraft("evaluate", run.folder.root, *other, status=2)


def test_files_of_generated_lora(regraft, base):
    pair = {"q_proj.A": torch.ones(2, 1, 32), "q_proj.B": torch.ones(2, 32, 1)}
    stated = {"layout": "text-to-lora", "scale": "1", "base": str(base)}
    for tensors, metadata, cause in [
        (pair | {"q_proj.A": torch.full((2, 1, 32), torch.nan)}, stated, "not finite"),
        (pair | {"notes": torch.ones(1)}, stated, "It should hold only tensors"),
        (pair, stated | {"format_version": "99"}, "a newer regraft"),
        (pair, stated | {"scale": "much"}, "cannot be read"),
        (pair, stated | {"layout": "text-to-lara"}, "Did you mean 'text-to-lora'"),
        (pair, stated | {"base": ""}, "names no base model"),
    ]:
        save_file(tensors, "stacked.safetensors", metadata)
        assert cause in regraft("adapter", "import", "stacked.safetensors", "--out=out", status=2)
    Path("stacked.safetensors").write_text("cut")
    assert "is damaged" in regraft("adapter", "import", "stacked.safetensors", "--out=out", status=2)
    assert "is not a file" in regraft("adapter", "import", "none.pt", "--out=out", status=2)


def test_adapters_that_a_tool_cannot_take(regraft, base):
    adapter = Path(random_adapter(base, "adapter"))
    assert "is to be one file" in regraft("adapter", "export", adapter, "--out=out", status=2)
    assert "no kind of picture" in regraft("adapter", "inspect", adapter, "--plot=a.txt", status=2)
    settings = json.loads((adapter / "adapter_config.json").read_text())
    for change, command, cause in [
        ({"base_model_name_or_path": None}, ["merge"], "--base"),
        ({"r": 600}, ["export", "--adapter"], "its rank is above 512"),
        ({"bias": "all"}, ["export", "--adapter"], "it trains biases"),
        ({"peft_type": "IA3"}, ["export", "--adapter"], "its kind is IA3"),
    ]:
        (adapter / "adapter_config.json").write_text(json.dumps(settings | change))
        assert cause in regraft(*command, adapter, "--out=out", status=2)


TRACE = {"id": "tr-" + "0" * 32}


@pytest.mark.parametrize(
    ("shape", "body", "cause"),
    [
        (Feedback, [], "valid dictionary"),
        (Feedback, TRACE, "give 'good'"),
        (Feedback, TRACE | {"good": True, "correction": "a"}, "needs no correction"),
        (Feedback, TRACE | {"correction": " "}, "the correction is empty"),
        (Chat, chat("a") | {"chat_template_kwargs": {"messages": []}}, "may have only enable_thinking"),
    ],
)
def test_a_request_that_contradicts_itself(shape, body, cause):
    with pytest.raises(ValidationError, match=cause):
        shape.model_validate(body)


@pytest.mark.parametrize(
    ("asked", "answer", "cause"),
    [
        ({"a": "1", "b": "2"}, {"role": "user", "content": "c"}, "not the assistant's message"),
        ({"a": "1", "b": "2"}, {"tool_calls": [{"function": {"name": "f", "arguments": {}}}]}, "is a tool call"),
        ("plain text", "c", "a JSON object of the columns a, b"),
    ],
)
def test_feedback_that_makes_no_row(asked, answer, cause):
    with pytest.raises(RowError, match=cause):
        as_a_document(Taught({"prompt": asked}, answer), "{a} {b}")


def test_more_arguments(regraft, base, monkeypatch, capsys):
    assert "invalid choice" in regraft("adapter", "sharpen", status=2)
    monkeypatch.setenv("REGRAFT_API_KEY", "secret")
    assert (main(["serve", str(base), "--no-api-key"]), "Remove one of them" in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize(
    ("error", "words"), [(PermissionError(13, "Denied"), "permissions"), (KeyError(1), "has a bug")]
)
def test_an_error_that_is_not_the_users_gets_status_1(regraft, monkeypatch, error, words):
    monkeypatch.setattr("regraft.cli.main.parse_arguments", mock.Mock(side_effect=error))
    assert words in regraft("status", "tiny", status=1)


def test_models_that_gguf_cannot_describe(regraft, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    dynamic = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
    for settings, cause in [
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"rope_parameters": dynamic}, "'dynamic' scaling"),
    ]:
        folder = save_base(tmp_path / next(iter(settings)), "qwen2", **settings)
        assert cause in regraft("export", folder, "--format=gguf", "--out=out", status=2)


def test_a_beir_folder_in_a_bucket_without_the_split(plan_embedder):
    files = {"corpus.jsonl": '{"_id": "1", "text": "a"}', "queries.jsonl": '{"_id": "1", "text": "a"}'}
    for name, text in (files | {"qrels/other.tsv": "query-id\tcorpus-id\tscore\n1\t1\t1\n"}).items():
        fsspec.filesystem("memory").pipe(f"/refused-beir/{name}", text.encode())
    with pytest.raises(InputError, match=r"has no qrels/train\.tsv"):
        plan_embedder(data__train="memory://refused-beir")


def test_a_source_of_which_every_row_is_erased(plan, regraft, base):
    regraft("promote", base, "--name=tiny")
    regraft("erase", "tiny", "eval.jsonl", "--yes")
    with pytest.raises(InputError, match=r"data\.eval: all of its rows have been erased"):
        plan()


def test_without_mlflow_a_run_stops_and_a_check_says_what_it_cannot_know(config_file, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    config = load_config(config_file, {"data.eval": None, "retrain.incremental": True})
    assert RunInputs(config, needs_mlflow=False).validate().kind is None
    assert all(words in caplog.text for words in ("were erased", "by their hashes", "plan of a full retraining"))
    with_own_rows = load_config(config_file, {"retrain.incremental": True})
    for inputs in (RunInputs(config), *(RunInputs(one, DataFiles(one.data)) for one in (config, with_own_rows))):
        with pytest.raises(TransientError, match="MLflow"):
            inputs.validate()
