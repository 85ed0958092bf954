"""python -m benchmarks.image_questions CONFIG

Runs a config of rows with `image`, `question` and `answer`, and sets its model beside two controls: each question's
commonest training answer, which needs no image, and the model itself with the test images shuffled.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from regraft.config.loading import load_config
from regraft.data.readers import rows_of
from regraft.evaluation.metrics.questions import vqa_accuracy
from regraft.evaluation.results import Outcome, read_outcomes
from regraft.images.files import content_of
from regraft.images.marks import images_of
from regraft.runs.validation import RunInputs

_METRIC = "vqa_accuracy"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.image_questions")
    parser.add_argument("config")
    config, started = parser.parse_args().config, time.monotonic()
    result = _regraft("run", config)
    print(f"The whole run took {(time.monotonic() - started) / 60:.1f} minutes. {result['gate']['reason']}")
    outcomes = read_outcomes(Path(result["run_dir"], "eval", "candidate.jsonl"))
    print(f"{len(outcomes):,} test rows, about {len({one.group for one in outcomes})} images.")
    scores = {role: result["metrics"][role][_METRIC] for role in ("candidate", "base")}
    scores["the commonest answer to each question"] = _without_images(config, outcomes)
    scores["candidate, with shuffled images"] = _with_shuffled_images(config, result["merged_dir"], outcomes)
    print(*(f"{name}: {score:.3f}" for name, score in scores.items()), sep="\n")


def _regraft(*words: str) -> Any:
    command = [sys.executable, "-m", "regraft", *words, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _without_images(config: str, outcomes: list[Outcome]) -> float:
    """A question that no training row has gets the commonest answer of all."""
    tested, answers = {one.row_id for one in outcomes}, defaultdict[str | None, Counter[str]](Counter)
    for row in (row for file in RunInputs(load_config(config)).files.train for row in rows_of(file)):
        for question in () if f"{row.id:016x}" in tested else (row.fields["question"].lower(), None):
            answers[question][str(row.fields["answer"]).lower()] += 1
    usual = (answers[str((one.row or {})["question"]).lower()] or answers[None] for one in outcomes)
    return fmean(
        vqa_accuracy(own.most_common(1)[0][0], [one.reference]) for own, one in zip(usual, outcomes, strict=True)
    )


def _with_shuffled_images(config: str, model: str, outcomes: list[Outcome]) -> float:
    """All questions about one image get the same other one."""
    rows = [one.row or {} for one in outcomes]
    keys = sorted({images_of(row)[0] for row in rows})
    random.Random(0).shuffle(keys)
    with tempfile.TemporaryDirectory(prefix="regraft-benchmark-") as scratch:
        for key, other in zip(keys, keys[1:] + keys[:1], strict=True):
            Path(scratch, str(key)).write_bytes(content_of(other))
        shuffled = [
            {"image": str(images_of(row)[0]), "question": row["question"], "answer": row["answer"]} for row in rows
        ]
        Path(scratch, "rows.json").write_text(json.dumps(shuffled))
        found = _regraft("evaluate", model, config, f"--data.eval={scratch}/rows.json")
    return float(found["metrics"]["candidate"][_METRIC])


if __name__ == "__main__":
    main()
