"""Search, metrics, the baseline and mining, against pytrec_eval, bm25s, scipy and sentence-transformers."""

import json
import random
from pathlib import Path
from statistics import fmean

import bm25s
import numpy as np
import pytest
import pytrec_eval
import torch
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

from regraft.config.schema.evaluation import GateConfig
from regraft.errors import InputError
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.results import EvalFolder, read_outcomes
from regraft.gate.comparison import pair_rows
from regraft.gate.policy import compare_with_rival
from regraft.objectives.embedding import search
from regraft.objectives.embedding.evaluation import bm25_baseline, ensure_mined, mining_job
from regraft.objectives.embedding.store import GroupStore

from embedders import TOPICS, edit_json, save_encoder, save_sentence_model, topic_rows, write_beir
from test_embedding_data import rows_in
from tiny import outcome, parity_rows, scored, write_jsonl


def sentences(count, seed):
    words = random.Random(seed)
    found = (" ".join(words.choices([*TOPICS, *"abcdefg"], k=words.randint(2, 30))) for _ in range(2 * count))
    return list(dict.fromkeys(found))[:count]


@pytest.fixture
def collection(tmp_path, monkeypatch):
    """More documents than are kept of a ranking, graded, and searched in several blocks."""
    monkeypatch.setattr("regraft.objectives.embedding.search.PASSAGES_AT_ONCE", 64)
    monkeypatch.setattr("regraft.objectives.embedding.search.QUERIES_AT_ONCE", 16)
    documents = {f"d{n}": text for n, text in enumerate(sentences(300, seed=0))}
    queries, draw = {f"q{n}": f"{text} ?" for n, text in enumerate(sentences(40, seed=1))}, random.Random(2)
    qrels = {
        query: {
            name: draw.randint(n == 0, 3) for n, name in enumerate(draw.sample(list(documents), draw.randint(1, 30)))
        }
        for query in queries
    }
    lines = [(query, *query_row) for query, own in qrels.items() for query_row in own.items()]
    return write_beir(tmp_path / "beir", documents, queries, train=lines, test=lines), documents, queries, qrels


def by_trec_eval(scores, documents, queries, qrels):
    def measure(name, depth):
        run = {
            query: dict(sorted(zip(documents, map(float, own), strict=True), key=lambda item: -item[1])[:depth])
            for query, own in zip(queries, scores, strict=True)
        }
        return fmean(
            next(iter(found.values())) for found in pytrec_eval.RelevanceEvaluator(qrels, {name}).evaluate(run).values()
        )

    return {
        "ndcg_at_10": measure("ndcg_cut.10", 1000),
        "mrr_at_10": measure("recip_rank", 10),
        "recall_at_100": measure("recall.100", 1000),
    }


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
def test_the_metrics_are_those_of_pytrec_eval_over_the_whole_corpus(regraft, collection, tmp_path, similarity):
    folder, documents, queries, qrels = collection
    prompts = {"query": "a: ", "document": "b: "}
    model = save_sentence_model(tmp_path / "model", normalize=False, prompts=prompts, similarity_fn_name=similarity)
    metrics = regraft("evaluate", model, f"--data.eval={folder}")["metrics"]
    theirs = SentenceTransformer(str(model))
    scores = theirs.similarity(
        theirs.encode_query(list(queries.values())), theirs.encode_document(list(documents.values()))
    )
    loss = metrics["candidate"].pop("loss")
    assert metrics["candidate"] == pytest.approx(by_trec_eval(scores, documents, queries, qrels))
    assert 0.02 < metrics["candidate"]["ndcg_at_10"] < metrics["candidate"]["recall_at_100"] < 0.9

    logits = scores.double() / (0.05 if similarity == "cosine" else 1)
    relevant = torch.tensor([[qrels[query].get(name, 0) > 0 for name in documents] for query in queries])
    losses = [
        (own[marked].logaddexp(own[~marked].logsumexp(0)) - own[marked]).mean()
        for own, marked in zip(logits, relevant, strict=True)
    ]
    assert loss == pytest.approx(fmean(losses), rel=1e-4)

    index = bm25s.BM25(k1=1.2, b=0.75, method="lucene")
    index.index([text.split() for text in documents.values()], show_progress=False)
    lexical = [index.get_scores(text.split()[:-1]) for text in queries.values()]
    assert metrics["bm25"] == pytest.approx(by_trec_eval(lexical, documents, queries, qrels), abs=2e-3)  # ties


def test_bm25_on_scifact_is_near_the_published_figure(plan_embedder, inline_jobs, shared_data):
    """BEIR's paper gives 0.665, with stemming."""
    held_out = plan_embedder(data__train=shared_data / "scifact").data.held_out
    assert bm25_baseline(held_out, None)["ndcg_at_10"] == pytest.approx(0.665, abs=0.01)


def test_equal_scores_are_ranked_by_position_in_blocks_of_any_size():
    scores = torch.tensor([[0.0, -2.0, 1.0, -0.0, -torch.inf, 1.0, -1.0]])
    for size in (1, 3, 7):
        best = search.Best(7)
        for start in range(0, 7, size):
            best.add(start, scores[:, start : start + size])
        assert best.positions() == [[2, 5, 0, 3, 6, 1]]


def test_rows_of_one_query_are_one_query_which_never_finds_itself(regraft, encoder):
    pairs = [("apple", "river"), ("apple", "stone"), ("river", "apple"), ("cloud", "cloud")]
    write_jsonl(Path("pairs.jsonl"), [{"query": query, "positive": positive} for query, positive in pairs])
    found = regraft("evaluate", encoder, "--data.eval=pairs.jsonl")
    rows = {row.prompt: row for row in read_outcomes(Path(found["eval_dir"], "candidate.jsonl"))}
    assert {query: row.ranking.grades for query, row in rows.items()} == {"apple": [1, 1], "river": [1], "cloud": [1]}
    assert [query for query, row in rows.items() if row.prediction == query] == ["cloud"]


def test_a_limit_leaves_the_corpus_whole_and_reuses_its_vectors(regraft, encoder, collection):
    def rankings(*limit):
        found = regraft("evaluate", encoder, f"--data.eval={collection[0]}", *limit)
        return {row.prompt: row.ranking for row in read_outcomes(Path(found["eval_dir"], "candidate.jsonl"))}

    every, some = rankings(), rankings("--evaluate.limit=5")
    assert len(some) == 5
    assert some == {query: every[query] for query in some}
    assert len(list(Path("home/cache/vectors").glob("*/vectors.f32"))) == 1


def test_two_processes_share_the_corpus_and_the_queries(regraft, encoder, collection, monkeypatch):
    alone = regraft("evaluate", encoder, f"--data.eval={collection[0]}")["metrics"]["candidate"]
    monkeypatch.setenv("REGRAFT_HOME", "other-home")
    monkeypatch.setattr("regraft.evaluation.runner.count_processes", lambda eval_models: 2)
    assert regraft("evaluate", encoder, f"--data.eval={collection[0]}")["metrics"]["candidate"] == pytest.approx(alone)


def test_spearman_on_scored_pairs_is_scipys(regraft, encoder):
    firsts, seconds, scores = sentences(50, seed=3), sentences(50, seed=4), [n * 7 % 5 for n in range(50)]
    lines = [f"{a},{b},{score}" for a, b, score in zip(firsts, seconds, scores, strict=True)]
    Path("sts.csv").write_text("\n".join(["sentence1,sentence2,score", *lines]))
    theirs = SentenceTransformer(str(encoder))
    expected = spearmanr(theirs.similarity_pairwise(theirs.encode(firsts), theirs.encode(seconds)), scores).statistic
    assert regraft("evaluate", encoder, "--data.eval=sts.csv")["metrics"] == {
        "candidate": {"spearman": pytest.approx(expected)},
        "sets": {},
    }


def test_the_gate_on_spearman_finds_a_gain_and_seldom_imagines_one():
    def passes(seed, noise):
        draw = np.random.default_rng(seed)
        truth = draw.normal(size=150)
        models = [
            scored(
                [
                    outcome(n, similarity_and_score=pair)
                    for n, pair in enumerate(zip(truth + own * draw.normal(size=150), truth.round(), strict=True))
                ],
                "spearman",
            )
            for own in (noise, 1.0)
        ]
        return compare_with_rival(GateConfig(metric="spearman"), pair_rows(*models, "spearman"), "the base").passed

    assert all(passes(seed, noise=0.3) for seed in range(3))
    assert sum(passes(seed, noise=1.0) for seed in range(40)) <= 5
    assert find_metric("spearman").value([outcome(n, similarity_and_score=(0.5, n)) for n in range(5)]) == 0


def test_a_prompt_of_the_configs_cannot_handicap_the_base(plan_embedder, finish, regraft, encoder):
    held_out = write_jsonl(Path("held.jsonl"), [{"query": f"{text} ?", "positive": text} for text in sentences(30, 5)])
    finish(run := plan_embedder(data__eval=held_out, embedding__query_prompt="a b c d " * 9, train__max_steps=1))
    scores = EvalFolder(root=run.folder.eval).scores()
    alone = regraft("evaluate", encoder, f"--data.eval={held_out}", "--data.train=rows.jsonl")["metrics"]["candidate"]
    assert scores.metrics["base"] == pytest.approx(alone)
    assert scores.details["base"].templates["data"]["ndcg_at_10"] < alone["ndcg_at_10"] - 0.1


def test_a_trained_pair_is_known_reversed_and_with_a_score(plan_embedder, finish):
    first, second = topic_rows(2)
    reversed_pairs = [{"query": first["positive"], "positive": first["query"]}, {"query": "new", "positive": "a"}]
    scored_pairs = [second | {"score": 1}, second | {"positive": "other", "score": 0}]
    files = write_jsonl(Path("held.jsonl"), reversed_pairs), write_jsonl(Path("sts.jsonl"), scored_pairs)
    finish(run := plan_embedder(data__eval=files[0], evaluate__sets__sts=files[1], train__max_steps=1))
    folder = EvalFolder(root=run.folder.eval)
    assert run.data.summary.counts.overlapping_rows == 1
    assert [folder.scores(name).details["candidate"].in_training for name in (None, "sts")] == [1, 1]


def test_a_score_beside_negatives_or_without_spread_makes_no_scored_pairs(regraft, encoder):
    write_jsonl(Path("rows.jsonl"), [row | {"score": 1} for row in topic_rows(3)])
    assert "all pairs have the same score" in regraft("evaluate", encoder, "--data.eval=rows.jsonl", status=2)
    write_jsonl(Path("rows.jsonl"), [row | {"score": 1, "negative": "n"} for row in topic_rows(3)])
    assert "ndcg_at_10" in regraft("evaluate", encoder, "--data.eval=rows.jsonl")["metrics"]["candidate"]


def test_a_language_model_that_was_trained_on_pairs_stays_one(plan, plan_embedder, train, regraft, base):
    run = train(plan(topic_rows(9), data__prompt="{query}\n", data__completion="{positive}", train__max_steps=1))
    assert "exact_match" in regraft("evaluate", run.folder.adapter, "--data.eval=rows.jsonl")["metrics"]["candidate"]
    embedder = train(plan_embedder(model__base=base, train__max_steps=1))
    assert [
        json.loads((one.folder.adapter / "regraft.json").read_text())["format_version"] for one in (run, embedder)
    ] == [2, 3]
    assert "of one kind" in regraft("adapter", "combine", run.folder.root, embedder.folder.root, "--out=both", status=2)
    with pytest.raises(InputError, match="is a language model, and this run trains an embedder"):
        plan_embedder(model__base=base, lora__continue_from=run.folder.root)
    with pytest.raises(InputError, match="is an embedder, and this run trains a language model"):
        plan(lora__stack_on=embedder.folder.root)


def test_an_encoder_that_states_no_limit_takes_a_long_text(regraft, tmp_path):
    edit_json(save_encoder(tmp_path / "model", "roberta") / "tokenizer_config.json", model_max_length=10**30)
    assert len(regraft("predict", tmp_path / "model", "a " * 200)["predictions"][0]["embedding"]) == 32


def test_an_embedder_is_not_scored_on_a_language_models_rows(regraft, encoder):
    write_jsonl(Path("rows.jsonl"), parity_rows(5))
    assert "is an embedder" in regraft("evaluate", encoder, "--data.eval=rows.jsonl", "--task=completion", status=2)
    assert "no known layout for an embedder" in regraft("evaluate", encoder, "--data.eval=rows.jsonl", status=2)


@pytest.mark.parametrize("margin", [0.001, 0.05])
def test_mining_takes_the_best_passages_below_the_positives_by_a_margin(
    plan_embedder, inline_jobs, collection, encoder, margin
):
    folder, documents, *_ = collection
    settings = {"data__train": folder, "embedding__mine_negatives": 4, "embedding__mining_margin": margin}
    run = plan_embedder(**settings)
    assert not ensure_mined(mining_job(run))
    assert ensure_mined(mining_job(plan_embedder(**settings, train__lr=0.5)))
    store, theirs, rows = GroupStore(run.data.folder), SentenceTransformer(str(encoder)), rows_in(run)
    vectors, mined = theirs.encode(list(documents.values())), np.load(mining_job(run).file)
    assert 0.5 < (mined > 0).mean() < 1
    for position, ids in zip(store.canonical_order(), mined, strict=True):
        query, positives, _ = rows[position]
        scores = dict(zip(documents.values(), vectors @ theirs.encode(query), strict=True))
        ceiling = min(map(scores.get, positives)) * (1 - margin)
        below = sorted(
            (score for text, score in scores.items() if score < ceiling and text not in positives), reverse=True
        )
        # By score, since rounding decides the order of texts that tie.
        assert [scores[store.passages.with_id(one).words] for one in ids if one] == pytest.approx(below[:4], abs=1e-5)


def test_mined_negatives_are_trained_on_and_never_come_from_held_out_rows(plan_embedder, train):
    held_out = write_jsonl(Path("held.jsonl"), [{"query": "x", "positive": "secret"}])
    run = plan_embedder(
        data__eval=held_out,
        embedding__mine_negatives=3,
        embedding__mining_margin=0,
        embedding__in_batch_negatives=False,
    )
    ensure_mined(mining_job(run))
    assert "secret" not in {text.words for text in GroupStore(run.data.folder).passages}
    assert json.loads(train(run).folder.history.read_text().splitlines()[0])["grad_norm"] > 0
