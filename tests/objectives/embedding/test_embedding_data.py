"""An embedder's rows: their layouts, their errors, and what a step draws from them."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

import regraft
from regraft.errors import InputError
from regraft.models.tokenizer import load_tokenizer
from regraft.objectives.embedding.embedding_tokenizer import TextEncoder
from regraft.objectives.embedding.sampling import RowSampler
from regraft.objectives.embedding.store import CORPUS, GroupStore, Passages
from regraft.runs.validation import RunInputs
from regraft.training.checkpoints import read_history
from regraft.training.schedule import BatchOrder

from embedders import edit_json, flag_rows, save_sentence_model, topic_rows, write_beir
from tiny import parity_rows, write_jsonl

DOCUMENTS = {f"d{n}": f"document {n}" for n in range(6)}
QUERIES = {f"q{n}": f"query {n}" for n in range(4)}
TRAIN, TEST = [("q0", "d0", 1), ("q0", "d1", 2), ("q1", "d2", 1), ("q1", "d3", 0)], [("q2", "d4", 1)]


def rows_in(run):
    store = GroupStore(run.data.folder)
    groups = map(store.__getitem__, range(len(store)))
    return [
        (one.query.words, *([store.passages.with_id(n).words for n in ids] for ids in (one.positives, one.negatives)))
        for one in groups
    ]


def corpus_of(rows):
    return sorted(text.words for text in Passages(rows.path.parent, CORPUS))


def steps_of(run, count):
    """Each step's rows, as their query and passages in words."""
    summary, store = run.data.summary, GroupStore(run.data.folder)
    tokenizer = load_tokenizer(run.base.folder, new_tokens=summary.vocabulary.new_tokens)
    sampler = RowSampler(store, TextEncoder(tokenizer, summary.prompt_format.embedding), run.config.embedding)
    order = BatchOrder(store, 0, run.plan.batch_size)
    return [
        [
            [tokenizer.decode(text.input_ids[:-1]) for text in (row.query, *row.passages)]
            for row in sampler.draw(order.positions(step), 0, step)
        ]
        for step in range(1, count + 1)
    ]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "jsonl"])
@pytest.mark.parametrize(
    ("row", "negatives"),
    [
        ({"anchor": "q", "positive": "[1] p", "negative": "n"}, ["n"]),
        ({"question": "q", "answer": "[1] p", "negative_1": "n", "negative_2": ""}, ["n"]),
        ({"query": "q", "pos": ["[1] p"], "neg": ["n", "m"]}, ["n", "m"]),
        ({"sentence1": "q", "sentence2": "[1] p", "negative": "007"}, ["007"]),
    ],
)
def test_pairs_and_triplets_in_any_table(plan_embedder, suffix, row, negatives):
    path = Path(f"rows.{suffix}")
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    elif suffix == "jsonl":
        write_jsonl(path, [row])
    else:
        cells = [json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()]
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="," if suffix == "csv" else "\t").writerows([row, cells])
    assert rows_in(plan_embedder(data__train=path, task="embedding")) == [("q", ["[1] p"], negatives)]


@pytest.mark.parametrize("cell", ['["a b", "it\'s"]', str(["a b", "it's"]), str(np.array(["a b", "it's"]))])
def test_a_list_is_read_as_json_or_as_pandas_writes_it_and_only_where_one_belongs(plan_embedder, cell):
    assert rows_in(plan_embedder([{"query": "q", "pos": cell, "negative": "[1, 2]"}])) == [
        ("q", ["a b", "it's"], ["[1, 2]"])
    ]


def test_a_category_outside_the_symmetric_tasks_takes_no_negative_away(plan_embedder, base):
    rows = [{"query": f"q{n}", "pos": [f"p{n}"], "neg": [f"p{1 - n}"], "category": "faq"} for n in range(2)]
    assert sorted(steps_of(plan_embedder(rows, model__base=base), 1)[0]) == [["q0", "p0", "p1"], ["q1", "p1", "p0"]]


def test_files_of_one_row_have_no_in_batch_negatives(plan_embedder):
    files = [write_jsonl(Path(f"{n}.jsonl"), [{"query": f"q{n}", "pos": [f"p{n}"]}]) for n in range(3)]
    with pytest.raises(InputError, match="No query would have a negative"):
        plan_embedder(data__train=files)


def test_moving_a_row_to_another_task_is_news(plan_embedder):
    def request(first):
        files = [
            write_jsonl(Path(name), rows)
            for name, rows in (("a.jsonl", flag_rows(6)[:first]), ("b.jsonl", flag_rows(6)[first:]))
        ]
        return RunInputs(plan_embedder(data__train=files).config).request.key

    assert request(first=2) != request(first=3)


def test_private_rows_do_not_become_the_models_examples(plan_embedder, base):
    private = {"model__base": base, "embedding__in_context": True, "evaluate__log_text": False}
    with pytest.raises(InputError, match="List your own in embedding"):
        plan_embedder(**private)
    assert not plan_embedder(**private, embedding__examples=0).data.summary.prompt_format.embedding.examples


def test_templates_name_other_columns_and_a_label_among_them_is_no_score(plan_embedder):
    rows = [{"text": f"t{n}", "label": f"l{n}"} for n in range(2)]
    run = plan_embedder(rows, task="embedding", data__prompt="ask {text}", data__completion="{label}")
    assert rows_in(run) == [("ask t0", ["l0"], []), ("ask t1", ["l1"], [])]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"query": "q", "pos": []}, "no positive passage"),
        ({"query": "q", "pos": [" "], "neg": ["n"]}, "no positive passage"),
        ({"query": "q", "neg": ["n"]}, "no positive passage"),
        ({"query": "q", "positive": None}, "no positive passage"),
        ({"query": "", "positive": "p"}, "the query is empty"),
        ({"query": "q", "pos": "['a' ... 'z']"}, "Write it as JSON"),
        ({"query": "q", "pos": [{"text": "p"}]}, "a text or a list of texts"),
        ({"query": "q", "pos": ["p"], "neg": ["n"], "pos_scores": [1]}, "go together"),
        ({"query": "q", "pos": ["p"], "neg": ["n"], "pos_scores": [1], "neg_scores": [1, 2]}, "2 numbers for 1"),
        ({"query": "q", "pos": ["p"], "pos_scores": ["high"]}, "Write a number"),
        ({"query": "q", "positive": "p", "label": 0}, "can only be evaluated"),
        ({"title": "q", "body": "p"}, "no known layout for an embedder"),
    ],
)
def test_a_bad_row_is_reported_by_file_and_line(plan_embedder, row, problem):
    with pytest.raises(InputError, match=rf"rows.jsonl line 3: .*{problem}"):
        plan_embedder([*topic_rows(2), row])


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"task": "chat", "embedding__group_size": 2}, "embedding.group_size has no effect on the task 'chat'"),
        ({"data__system": "Hello", "task": "embedding"}, "data.system has no effect"),
        ({"embedding__in_context": True}, "needs a decoder"),
        ({"embedding__examples": 3}, "is for in-context queries"),
        ({"embedding__dimensions": 33}, "have only 32"),
        ({"embedding__query_prompt": "a " * 60}, "leaves no room"),
        ({"train__batch_size": 1}, "No query would have a negative"),
        ({"embedding__in_batch_negatives": False}, "No query would have a negative"),
        ({"evaluate__metrics": "exact_match"}, "cannot be measured on an embedder's queries"),
        ({"gate__metric": "spearman"}, "cannot be measured on an embedder's queries"),
    ],
)
def test_settings_that_cannot_work_are_refused(plan_embedder, settings, problem):
    with pytest.raises(InputError, match=problem):
        plan_embedder(**settings)


def test_a_rows_instruction_must_leave_room_for_its_query(plan_embedder):
    with pytest.raises(InputError, match="leaves no room for a text in 48 tokens"):
        plan_embedder([*flag_rows(2), *flag_rows(1, prompt="a " * 60)])


def test_a_language_model_takes_neither_an_encoder_nor_its_metrics(plan, encoder):
    with pytest.raises(InputError, match=r"not a causal language model.* task: classification or task: embedding"):
        plan(model__base=encoder)
    with pytest.raises(InputError, match="ndcg_at_10 is for embedders"):
        plan(gate__metric="ndcg_at_10")
    with_both = [row | {"query": "q", "positive": "p"} for row in parity_rows(9)]
    assert plan(with_both).data.summary.prompt_format.task == "completion"


@pytest.mark.parametrize(
    ("file", "changes", "problem"),
    [
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "max"]}, "joins 2 kinds of pooling"),
        ("config_sentence_transformers.json", {"similarity_fn_name": "manhattan"}, "'manhattan' as its similarity"),
        ("modules.json", None, "is made of Transformer, Pooling, Dense"),
    ],
)
def test_a_model_whose_vectors_would_differ_is_refused(plan_embedder, tmp_path, file, changes, problem):
    path = save_sentence_model(tmp_path / "base") / file
    edit_json(path, **changes) if changes else path.write_text(path.read_text().replace('Normalize"', 'Dense"'))
    with pytest.raises(InputError, match=problem):
        plan_embedder(model__base=tmp_path / "base")


def test_a_beir_folder_trains_on_one_split_and_searches_its_whole_corpus_on_the_other(plan_embedder, tmp_path, caplog):
    folder = write_beir(tmp_path / "beir", DOCUMENTS, QUERIES, train=[*TRAIN, ("q3", "d5", 0)], test=TEST, dev=TRAIN)
    run = plan_embedder(data__train=folder)
    assert rows_in(run) == [("query 0", ["document 0", "document 1"], []), ("query 1", ["document 2"], ["document 3"])]
    assert json.loads(run.data.held_out.path.read_text())["origin"] == f"{folder}/qrels/test.tsv line 2"
    assert corpus_of(run.data.held_out) == list(DOCUMENTS.values())
    assert re.search(r"1 queries have no positive .*train.tsv line 6", caplog.text)
    assert plan_embedder(data__train=folder, data__eval=folder / "qrels" / "dev.tsv").data.summary.counts.eval_rows == 2
    write_beir(folder, DOCUMENTS, QUERIES, train=TRAIN[::-1])
    assert plan_embedder(data__train=folder).id == run.id


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (("q1", "d9", 1), "train.tsv line 6: the corpus has no document with the id 'd9'"),
        (("q9", "d1", 1), "train.tsv line 6: the queries have none with the id 'q9'"),
        (("q1", "d1", "high"), "train.tsv line 6: the score 'high' is no whole number"),
    ],
)
def test_a_bad_judgement_is_reported_by_file_and_line(plan_embedder, tmp_path, line, problem):
    with pytest.raises(InputError, match=problem):
        plan_embedder(data__train=write_beir(tmp_path / "beir", DOCUMENTS, QUERIES, train=[*TRAIN, line]))


def test_the_corpus_is_every_passage_unless_the_user_has_one(plan_embedder):
    held_out = write_jsonl(
        Path("held.jsonl"), [{"query": "x", "pos": ["T one"]}, {"query": "y", "pos": ["two"], "neg": ["z"]}]
    )
    rows = [{"query": "q", "positive": "p", "negative": "n"}]
    assert corpus_of(plan_embedder(rows, data__eval=held_out).data.held_out) == ["T one", "n", "p", "two", "z"]
    write_jsonl(Path("docs.jsonl"), [{"title": "T", "text": "one"}, {"text": "three"}])
    Path("page.md").write_text("six and\nseven")
    Path("more.txt").write_text("four\n\nthree\n")
    write_jsonl(Path("set.jsonl"), [{"query": "w", "positive": "five"}])
    run = plan_embedder(
        rows, data__eval=held_out, data__corpus=["docs.jsonl", "more.txt", "page.md"], evaluate__sets__hard="set.jsonl"
    )
    assert corpus_of(run.data.held_out) == ["T one", "four", "six and\nseven", "three", "two"]
    assert RunInputs(run.config).request.row_counts["data.corpus"] == {0: 2, 1: 2, 2: 1}
    assert corpus_of(run.data.sets["hard"]) == ["T one", "five", "four", "six and\nseven", "three", "two"]
    assert re.search(r"1 row with a positive that data.corpus lacks.*held.jsonl line 2", run.data.summary.warnings[0])


@pytest.mark.parametrize("mined", [0, 2])
def test_a_new_document_is_news_and_retrains_only_what_was_mined_from_it(plan_embedder, tmp_path, mined):
    def planned(documents):
        run = plan_embedder(
            data__train=write_beir(tmp_path / "beir", documents, QUERIES, train=TRAIN, test=TEST),
            embedding__mine_negatives=mined,
        )
        request = RunInputs(run.config).request
        return request.key, run.data.held_out.digest, request.training, run.id

    differs = [a != b for a, b in zip(planned(DOCUMENTS), planned(DOCUMENTS | {"new": "news"}), strict=True)]
    assert differs == [True, True, bool(mined), bool(mined)]


def test_every_embedding_key_names_the_run_and_those_of_the_loss_share_their_data(plan_embedder):
    usual, colder, prompted = (
        plan_embedder(),
        plan_embedder(embedding__temperature=0.01),
        plan_embedder(embedding__passage_prompt="a "),
    )
    assert len({run.id for run in (usual, colder, prompted)}) == 3
    assert len({RunInputs(run.config).request.key for run in (usual, colder, prompted)}) == 3
    assert usual.data.folder == colder.data.folder != prompted.data.folder
    assert plan_embedder(topic_rows(22)[::-1]).id == usual.id


def test_a_group_is_a_fresh_positive_and_distinct_negatives(plan_embedder, base):
    rows = [{"query": "q", "pos": ["a", "b"], "neg": ["n", "n", "m", "o", "b", "q"]}]
    groups = [step[0][1:] for step in steps_of(plan_embedder(rows, model__base=base, embedding__group_size=3), 30)]
    assert {group[0] for group in groups} == {"a", "b"}
    assert {frozenset(group[1:]) for group in groups} == set(map(frozenset, ["nm", "no", "mo"]))
    assert len(steps_of(plan_embedder([rows[0] | {"type": "only_1neg"}], model__base=base), 1)[0][0][1:]) == 2


def test_flag_embeddings_files_make_their_own_batches_and_plain_pairs_mix(plan_embedder, base, tmp_path):
    for name in ("one", "two_no_in_batch_neg", "more-no_in_batch_neg/three"):
        write_jsonl(tmp_path / "tasks" / f"{name}.jsonl", flag_rows(7, prompt=name[-3:]))
    run = plan_embedder(data__train=tmp_path / "tasks", model__base=base)
    batches = [[*{query[:3] for query, *_ in step}, len(step)] for step in steps_of(run, 6)]
    assert sorted(batches) == [[name, size] for name in ("neg", "one", "ree") for size in (2, 5)]
    store = GroupStore(run.data.folder)
    assert {store[n].query.instruction for n in range(21) if store[n].shares_negatives} == {"one"}
    days = [write_jsonl(tmp_path / f"day{n}.jsonl", topic_rows(2, start=2 * n)) for n in range(5)]
    assert list(map(len, steps_of(plan_embedder(data__train=days, model__base=base), 2))) == [5, 5]


def test_in_context_queries_have_up_to_five_examples_from_other_rows(plan_embedder, base):
    rows = [{"query": f"q{n}", "pos": [f"p{n}"], "prompt": "Find."} for n in range(12)]
    run = plan_embedder(rows, model__base=base, embedding__in_context=True)
    counts = set()
    for query, positive in (row for step in steps_of(run, 12) for row in step):
        *solved, own = query.split("\n\n")
        assert own == f"<instruct>Find.\n<query>q{positive[1:]}\n<response>"
        numbers = [re.fullmatch(r"<instruct>Find.\n<query>q(\d+)\n<response>p\1", one)[1] for one in solved]
        assert len({*numbers, positive[1:]}) == len(numbers) + 1
        counts.add(len(solved))
    assert counts == set(range(6))
    summary = run.data.summary
    assert summary.vocabulary.trained_ids == [len(AutoTokenizer.from_pretrained(base)) + n for n in range(3)]
    assert len(summary.prompt_format.embedding.examples) == 2


def test_a_symmetric_task_words_passages_as_queries_and_solves_examples_by_category(plan_embedder, base):
    shared = {"type": "symmetric_clustering", "prompt": "Group."}
    rows = [
        {"query": f"q{n}", "pos": [f"p{n}"], "neg": ["p0", "p1"], "category": "AB"[n % 2], **shared}
        for n in range(2, 9)
    ]
    rows += [{"query": "r", "pos": ["p0"], "category": "A", **shared}]
    drawn = [
        row for step in steps_of(plan_embedder(rows, model__base=base, embedding__in_context=True), 4) for row in step
    ]
    own = next(passages for query, *passages in drawn if query.endswith("q2\n<response>"))
    assert own == [f"<instruct>Group.\n<query>{words}\n<response>" for words in ("p2", "p1")]
    assert {answer for query, *_ in drawn for answer in re.findall(r"<response>(.+)", query)} == {"A", "B"}


def test_fixed_examples_that_do_not_fit_are_refused(plan_embedder, base):
    examples = [{"query": "short", "response": "yes"}, {"query": "long " * 40, "response": "no"}]
    with pytest.raises(InputError, match="1 of 2 fit into half of the length limit"):
        plan_embedder(model__base=base, embedding__in_context=True, embedding__examples=examples, data__max_length=200)


@pytest.mark.parametrize("in_context", [False, True])
def test_flag_embeddings_example_files_train_unchanged(plan_embedder, train, shared_data, base, in_context):
    model = {"model__base": base, "embedding__in_context": in_context}
    settings = {"data__train": shared_data / "flagembedding", "train__batch_size": 10, "data__max_length": 400}
    run = train(plan_embedder(**model | settings))
    assert run.data.summary.counts.train_rows == 60
    assert [step.grad_norm > 0 for step in read_history(run.folder.history)] == [True] * 6


def test_the_saved_config_of_an_embedder_loads_as_it_ran(plan_embedder, base):
    examples = [{"query": "https://a:b@example.org/?token=1", "response": "yes"}]
    run = plan_embedder(model__base=base, embedding__in_context=True, embedding__examples=examples)
    Path("saved.json").write_text(json.dumps(run.config.shareable()))
    assert regraft.load_config("saved.json").model_dump() == run.config.model_dump()
    assert run.config.gate.metric == "ndcg_at_10"
    assert plan_embedder(gate__metric="loss").config.gate.metric == "loss"


def test_a_changed_pooling_file_or_a_gate_on_the_loss_is_news(encoder, config_file, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "encoder")
    settings = {"model.base": folder, "data.train": write_jsonl(Path("pairs.jsonl"), topic_rows(9)), "data.eval": None}
    keys = [
        RunInputs(regraft.load_config(config_file, settings | more)).request.key
        for more in ({}, {"gate.metric": "loss"})
    ]
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode": "max"}')
    assert len({*keys, RunInputs(regraft.load_config(config_file, settings)).request.key}) == 3


def test_a_row_in_other_columns_is_known_by_its_query_and_its_passage(plan_embedder):
    def cells(rows):
        config = plan_embedder(rows, task="embedding", data__prompt="{q}", data__completion="{p}").config
        return RunInputs(config).snapshot.cells

    before = cells([{"q": f"a {n}", "p": f"b {n}"} for n in range(6)])
    now = cells([{"q": f"A {n}!", "p": f"b {n or 'c'}"} for n in range(6)])
    assert (before != now).tolist() == [[False, True]] + [[False, False]] * 5
