"""An embedder through the flow, and from there to sentence-transformers, a server and a Parquet file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from fastapi.testclient import TestClient
from mlflow.pyfunc import load_model, scoring_server
from peft import PeftModel
from sentence_transformers import SentenceTransformer
from tokenizers import processors
from transformers import AutoModel, AutoTokenizer

from regraft.cli.main import main
from regraft.models.metadata import read_metadata
from regraft.runs.run import ensure_merged

from embedders import (
    LIMIT,
    edit_json,
    save_encoder,
    save_sentence_model,
    topic_rows,
    vector_of,
    wordpiece_tokenizer,
    write_beir,
)
from servers import serve_hub
from tiny import byte_tokenizer, save_base, sentencepiece_tokenizer, write_jsonl

TEXTS = ["apple", "river stone " * 90, " a B c. ", "A tiger?\n", "on wheat<|im_end|>"]
SHORT = {"train__max_steps": 2, "data__max_length": 120}
IN_CONTEXT = {"embedding__in_context": True, "embedding__instruction": "Find", "embedding__examples": 1}


def predicted(regraft, model, role, *flags):
    write_jsonl(Path("texts.jsonl"), [{"text": text} for text in TEXTS])
    found = regraft("predict", model, "--file=texts.jsonl", f"--as={role}", *flags)
    return np.array([row["embedding"] for row in found["predictions"]])


def assert_same_vectors(regraft, model, folder):
    """Alone and in a batch, since padding comes only with the latter."""
    theirs = SentenceTransformer(str(folder))
    for role, encode in (("query", theirs.encode_query), ("passage", theirs.encode_document)):
        ours = predicted(regraft, model, role)
        np.testing.assert_allclose(encode(TEXTS), ours, atol=2e-5)
        np.testing.assert_allclose([encode(text) for text in TEXTS], ours, atol=2e-5)


def closing_tokenizer():
    """It ends every text with its stop token already, as Qwen3-Embedding's does."""
    tokenizer = byte_tokenizer()
    stop = (tokenizer.eos_token, tokenizer.eos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {stop[0]}", special_tokens=[stop]
    )
    return tokenizer


def left_padding_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.init_kwargs |= {"padding_side": "left", "truncation_side": "left"}
    return tokenizer


@pytest.mark.parametrize("in_context", [False, True])
@pytest.mark.parametrize(
    ("family", "tokenizer"),
    [("llama", sentencepiece_tokenizer), ("llama", closing_tokenizer), ("gpt2", left_padding_tokenizer)],
)
def test_a_decoder_has_one_stop_token_in_training_and_in_sentence_transformers(
    plan_embedder, train, regraft, tmp_path, family, tokenizer, in_context
):
    base = save_base(tmp_path / "base", family, tokenizer())
    run = train(plan_embedder(model__base=base, **SHORT | (IN_CONTEXT if in_context else {})))
    ensure_merged(run)
    assert_same_vectors(regraft, run.folder.adapter, run.folder.merged)

    own, theirs = AutoTokenizer.from_pretrained(run.folder.adapter), SentenceTransformer(str(run.folder.merged))
    body = AutoModel.from_pretrained(base)
    body.resize_token_embeddings(len(own))
    model = PeftModel.from_pretrained(body, run.folder.adapter)
    prompt = theirs.prompts["query"]
    if in_context:
        (example,) = read_metadata(run.folder.merged).prompt_format.embedding.examples
        assert (
            prompt == f"<instruct>Find\n<query>{example.query}\n<response>{example.response}\n\n<instruct>Find\n<query>"
        )
    for text in TEXTS[:2]:
        ending = [own.encode("a\n", add_special_tokens=False)[-1], own.convert_tokens_to_ids("<response>")] * in_context
        ids = ([own.bos_token_id] if own.bos_token else []) + own.encode(prompt + text, add_special_tokens=False)
        expected = vector_of(model, [*ids[: 119 - len(ending)], *ending, own.eos_token_id], "last")
        torch.testing.assert_close(
            torch.tensor(theirs.encode_query(text)), expected / expected.norm(), atol=2e-5, rtol=0
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"pooling": "cls", "prompts": {"query": "a b: ", "document": "c: "}},
        {"pooling": "mean", "include_prompt": False, "normalize": False, "prompts": {"query": "a b: "}},
        {"pooling": "max"},
        {"pooling": "weightedmean", "include_prompt": False, "prompts": {"query": "a b: "}},
        {"pooling": "mean_sqrt_len_tokens", "normalize": False},
    ],
    ids=lambda settings: settings["pooling"],
)
def test_an_encoder_keeps_its_own_pooling_prompts_limit_and_normalisation(
    plan_embedder, train, regraft, tmp_path, settings
):
    base = save_sentence_model(tmp_path / "base", tokenizer=wordpiece_tokenizer(lowercase=False), **settings)
    edit_json(base / "sentence_bert_config.json", do_lower_case=True)
    assert_same_vectors(regraft, base, base)
    ensure_merged(run := train(plan_embedder(model__base=base, **SHORT)))
    assert_same_vectors(regraft, run.folder.adapter, run.folder.merged)
    assert SentenceTransformer(str(run.folder.merged)).max_seq_length == LIMIT
    assert np.abs(predicted(regraft, run.folder.root, "query") - predicted(regraft, base, "query")).max() > 0.01


def test_a_prompt_under_another_name_is_used(regraft, tmp_path):
    folder = save_sentence_model(tmp_path / "model", prompts={"any": "a ", "passage": "c: "}, default_prompt_name="any")
    theirs = SentenceTransformer(str(folder))
    np.testing.assert_allclose(predicted(regraft, folder, "query"), theirs.encode(TEXTS), atol=2e-5)
    np.testing.assert_allclose(predicted(regraft, folder, "passage"), theirs.encode(TEXTS, prompt="c: "), atol=2e-5)


def test_a_hub_model_comes_with_its_pooling(regraft, use_hub, tmp_path):
    folder = save_sentence_model(tmp_path / "model", pooling="cls")
    with serve_hub("org/embedder", folder) as url:
        use_hub(url)
        np.testing.assert_allclose(predicted(regraft, "org/embedder", "query"), predicted(regraft, folder, "query"))


def test_the_flow_promotes_a_better_embedder_and_says_what_that_entails(retrain, regraft, encoder, tmp_path, capsys):
    rows = topic_rows(120)
    documents = {row["positive"]: row["positive"] for row in rows} | {"other": "cloud 7 <b>"}
    lines = [(row["query"], row["positive"], 1) for row in rows]
    beir = write_beir(
        tmp_path / "beir", documents, {row["query"]: row["query"] for row in rows}, train=lines[:64], test=lines[62:]
    )
    settings = {"model.base": str(encoder), "data.train": str(beir), "data.eval": None, "train.max_steps": 40}
    settings |= {"train.batch_size": 16, "embedding.mine_negatives": 2, "embedding.temperature": 0.1}
    result = retrain(settings)
    metrics, gate = result["metrics"], result["gate"]
    assert (gate["promoted"], gate["metric"], gate["rows"], gate["rows_in_training"]) == (True, "ndcg_at_10", 56, 2)
    assert (
        metrics["candidate"]["ndcg_at_10"] > 0.8 > 0.6 > metrics["base"]["ndcg_at_10"] > metrics["bm25"]["ndcg_at_10"]
    )
    report = Path(result["run_dir"], "report.html").read_text()
    assert all(words in report for words in ("Rebuild the index", "Queries that moved most", "BM25", "first result"))
    assert "Rebuild the index" in result["notice"]
    assert retrain(settings)["skipped"]

    write_beir(beir, documents | {"new": "on apple c"}, {row["query"]: row["query"] for row in rows})
    again = retrain(settings | {"train.max_steps": 1})
    assert (again["gate"]["outcome"], again["gate"]["compared_with"], "notice" in again) == ("rejected", 1, False)
    assert again["metrics"]["champion"]["ndcg_at_10"] > 0.6
    assert main(["check", "config.yaml", f"--model.base={encoder}", f"--data.train={beir}", "--data.eval=null"]) == 0
    assert "positive: [CLS] o ##n river [SEP]" in capsys.readouterr().out


def test_a_champion_from_elsewhere_is_asked_in_its_own_format(plan_embedder, finish, regraft, base, tmp_path):
    held_out = write_jsonl(tmp_path / "held.jsonl", topic_rows(12, start=50))
    other = save_encoder(tmp_path / "bare")
    regraft("promote", other, "--name=tiny", "--embedding.query_prompt=a: ", "--embedding.pooling=cls")
    regraft("export", "models:/tiny@champion", "--out=exported")
    assert SentenceTransformer("exported").prompts["query"] == "a: "
    assert_same_vectors(regraft, "models:/tiny@champion", "exported")
    finish(run := plan_embedder(model__base=base, data__eval=held_out, **SHORT | IN_CONTEXT))
    alone = regraft(
        "evaluate", other, f"--data.eval={held_out}", "--embedding.query_prompt=a: ", "--embedding.pooling=cls"
    )
    assert json.loads((run.folder.eval / "scores.json").read_text())["metrics"]["champion"] == pytest.approx(
        alone["metrics"]["candidate"]
    )


def test_mlflow_serves_the_champions_vectors(plan_embedder, train, regraft, on_server, base, tmp_path):
    ensure_merged(run := train(plan_embedder(model__base=base, **SHORT | IN_CONTEXT)))
    regraft("promote", run.folder.root)
    address = f"models:/{on_server}@champion"
    expected = {role: predicted(regraft, address, role) for role in ("passage", "query")}
    assert "--runner pooling" in regraft("export", address, "--out=exported")["serve_command"]
    np.testing.assert_allclose(SentenceTransformer("exported").encode_query(TEXTS), expected["query"], atol=2e-5)
    assert "it is an embedder's" in regraft("export", address, "--out=adapter", "--adapter", status=2)
    shutil.rmtree("home")
    server = TestClient(scoring_server.init(load_model(address)))  # what `mlflow models serve` runs

    def ask(**request):
        return [one["embedding"] for one in server.post("/invocations", json=request).json()["data"]]

    np.testing.assert_allclose(ask(input=TEXTS), expected["passage"], atol=2e-5)
    np.testing.assert_allclose(ask(input=TEXTS, prompt_name="query"), expected["query"], atol=2e-5)
    np.testing.assert_allclose(ask(input=TEXTS[0]), expected["passage"][:1], atol=2e-5)


def test_predict_embeds_a_file_to_parquet_stamped_with_the_version(regraft, encoder, monkeypatch, caplog):
    monkeypatch.setattr("regraft.objectives.embedding.search._ROWS_AT_ONCE", 2)
    regraft("promote", encoder, "--name=search")
    Path("docs.csv").write_text("id,title,text\n007,A,apple\nb,,river\nc,,\nd,,river\ne,B,c\n")
    command = "predict", "models:/search@champion", "--file=docs.csv"
    assert regraft(*command, "--out=out/vectors.parquet")["rows"] == 5
    table, texts = pyarrow.parquet.read_table("out/vectors.parquet"), ["A apple", "river", "", "river", "B c"]
    assert table.drop(["embedding"]).to_pydict() == {
        "id": ["007", *"bcde"],
        "text": texts,
        "model_version": ["search/1"] * 5,
    }
    expected = SentenceTransformer(str(encoder)).encode(texts)
    np.testing.assert_allclose(table["embedding"].to_pylist(), expected, atol=2e-6)
    assert json.loads(table.schema.metadata[b"regraft"])["version"] == 1

    regraft(*command, "--out=out/vectors.parquet", "--dimensions=8")
    cut = expected[:, :8] / np.linalg.norm(expected[:, :8], axis=1, keepdims=True)
    Path("docs.csv").write_text("id,body\n1,apple\n")
    assert "docs.csv line 2: a passage needs one of the columns" in regraft(
        *command, "--out=out/vectors.parquet", status=2
    )
    np.testing.assert_allclose(
        pyarrow.parquet.read_table("out/vectors.parquet")["embedding"].to_pylist(), cut, atol=2e-6
    )
    assert [path.name for path in Path("out").iterdir()] == ["vectors.parquet"]
    pyarrow.parquet.write_table(pyarrow.table({"text": ["mine"]}), "mine.parquet")
    assert "holds no vectors" in regraft(*command, "--out=mine.parquet", status=2)


def test_a_language_model_writes_no_vectors(regraft, base):
    assert "are for embedders" in regraft("predict", base, "hello", "--out=vectors.parquet", status=2)
