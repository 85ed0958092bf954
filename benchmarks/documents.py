"""An adapter for five articles of XQuAD, against three controls, retrieval, and the base with the right passage.

    python benchmarks/documents.py QA_JSONL OUT [--only-adapter] [KEY=VALUE ...]

Each line of QA_JSONL has a title, a context, a question and an answer. The questions are only ever scored.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import regraft

CONFIG = Path(__file__).parents[1] / "configs" / "handbook.yaml"
Rows = list[dict[str, str]]
Scores = dict[str, float]
"""Token F1, by the question."""


def write_rows(path: Path, rows: Rows) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_articles(folder: Path, rows: Rows) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for title in {row["title"] for row in rows}:
        paragraphs = dict.fromkeys(row["context"] for row in rows if row["title"] == title)
        (folder / f"{title}.txt").write_text("\n\n".join(paragraphs))
    return folder


def choose_articles(every: Rows) -> tuple[Rows, Rows]:
    """The sixth to tenth, since the prompts were developed on the first five, and five others of about their length."""
    titles = list(dict.fromkeys(row["title"] for row in every))
    length = {title: sum(map(len, {row["context"] for row in every if row["title"] == title})) for title in titles}
    ours, usual = titles[5:10], np.mean([length[title] for title in titles[5:10]])
    others = sorted(titles[10:], key=lambda title: abs(length[title] - usual))[:5]
    return [row for row in every if row["title"] in ours], [row for row in every if row["title"] in others]


def command(*words: object, settings: dict[str, object]) -> dict[str, Any]:
    flags = [f"--{key}={value}" for key, value in settings.items()]
    line = [sys.executable, "-m", "regraft", *map(str, words), *flags, "--json"]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)


def read_scores(outcomes: Path) -> Scores:
    rows = map(json.loads, outcomes.read_text().splitlines())
    return {row["row"]["question"]: row["scores"]["token_f1"] for row in rows}


def evaluated(model: str, settings: dict[str, object]) -> Scores:
    settings = settings | {"evaluate.metrics": ["token_f1"]}
    result = regraft.evaluate(model, overrides=settings, dtype=settings["train.precision"])
    return read_scores(result.eval_dir / "candidate.jsonl")


def with_the_teachers_prompt(settings: dict[str, object]) -> Scores:
    from regraft.evaluation.metrics.text import token_f1
    from regraft.evaluation.runner import ensure_scored
    from regraft.objectives.distillation.findings import job_with_context
    from regraft.objectives.document.prompts import teachers_view
    from regraft.runs.validation import RunInputs

    run = RunInputs(regraft.load_config(CONFIG, settings)).dry_run.run
    ensure_scored([job := job_with_context(run, teachers_view(run.config))])
    return {row.row["question"]: token_f1(row.prediction, row.reference) for row in job.outcomes().rows}


def retrieved(rows: Rows, passages: list[str]) -> Rows:
    import bm25s

    (index := bm25s.BM25()).index(bm25s.tokenize(passages, show_progress=False), show_progress=False)
    found, _ = index.retrieve(bm25s.tokenize([row["question"] for row in rows], show_progress=False), k=1)
    return [row | {"context": passages[best]} for row, (best,) in zip(rows, found, strict=True)]


def controls(out: Path, rows: Rows, others: Rows, settings: dict[str, object]) -> dict[str, Scores]:
    base, precision = regraft.load_config(CONFIG, settings).model.base, settings["train.precision"]
    plain = {"model.base": base, "train.precision": precision}
    asked = plain | {"task": "chat", "data.eval": settings["data.eval"], "data.completion": "{answer}"}
    passages = list(dict.fromkeys(row["context"] for row in rows))
    texts = write_rows(out / "texts.jsonl", [{"text": text} for text in passages])
    (config := out / "text.yaml").write_text("name: text\n")
    by_heart = {"data.train": texts, "data.eval": texts, "train.epochs": 10, "train.batch_size": 4}
    next_token = command("run", config, settings=plain | by_heart)
    other = command(
        "run", CONFIG, settings=settings | {"name": "others", "data.train": write_articles(out / "others", others)}
    )
    found = write_rows(out / "retrieved.jsonl", retrieved(rows, passages))
    print(
        "Next-token loss on the articles:",
        *(f"{next_token['metrics'][one]['loss']:.2f}" for one in ("base", "candidate")),
    )
    return {
        "next-token training": evaluated(next_token["merged_dir"], asked | {"data.prompt": "{question}"}),
        "adapter of five other articles": read_scores(Path(other["run_dir"], "eval", "candidate.jsonl")),
        "base, right passage, plain prompt": evaluated(base, asked | {"data.prompt": "{context}\n\n{question}"}),
        "base, BM25's passage, teacher's prompt": with_the_teachers_prompt(settings | {"data.eval": found}),
    }


def paired_interval(ours: Scores, theirs: Scores, rows: Rows) -> tuple[float, float]:
    """95%, by a bootstrap over paragraphs, since the questions on one are not independent."""
    paragraph = {row["question"]: row["context"] for row in rows}
    groups = np.unique([paragraph[question] for question in ours], return_inverse=True)[1]
    sums, sizes = np.bincount(groups, [ours[one] - theirs[one] for one in ours]), np.bincount(groups)
    draws = np.random.default_rng(0).integers(len(sums), size=(10_000, len(sums)))
    low, high = np.quantile(sums[draws].sum(1) / sizes[draws].sum(1), [0.025, 0.975])
    return float(low), float(high)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--only-adapter", action="store_true")
    arguments = parser.parse_intermixed_args()
    out = arguments.out.absolute()
    os.environ |= {"REGRAFT_HOME": str(out / "home"), "HANDBOOK": str(out / "articles")}
    rows, others = choose_articles(list(map(json.loads, arguments.questions.read_text().splitlines())))
    settings: dict[str, object] = {"data.train": write_articles(out / "articles", rows), "train.precision": "fp32"}
    settings |= {"data.eval": write_rows(out / "questions.jsonl", rows)} | dict(
        one.split("=", 1) for one in arguments.settings
    )
    result = command("run", CONFIG, settings=settings)
    folder = Path(result["run_dir"], "eval")
    adapter = read_scores(folder / "candidate.jsonl")
    print(
        f"adapter: {np.mean(list(adapter.values())):.3f} on {len(adapter)} questions, from",
        result["data"]["train_rows"],
        "rows",
        flush=True,
    )
    rivals = {
        "base": read_scores(folder / "base.jsonl"),
        "base, right passage, teacher's prompt": with_the_teachers_prompt(settings),
    }
    for name, scores in (rivals | ({} if arguments.only_adapter else controls(out, rows, others, settings))).items():
        low, high = paired_interval(adapter, scores, rows)
        print(f"{name}: {np.mean(list(scores.values())):.3f}; the adapter's lead is {low:+.3f} to {high:+.3f}")


if __name__ == "__main__":
    main()
