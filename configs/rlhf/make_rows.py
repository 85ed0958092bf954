"""python make_rows.py REVIEWS.csv FOLDER

Writes the rows of the examples in docs/rewards.md, from a table of reviews with the columns text, label and source.
A prompt is the first four words of a film review.
"""

import csv
import json
import sys
from itertools import cycle
from pathlib import Path

_WORDS_IN_A_PROMPT = 4


def make_rows(reviews: Path, folder: Path) -> None:
    with reviews.open(encoding="utf-8", newline="") as file:
        films = [(row["text"].split(), row["label"]) for row in csv.DictReader(file) if row["source"] == "imdb"]
    parts = [
        (" ".join(words[:_WORDS_IN_A_PROMPT]), " ".join(words[_WORDS_IN_A_PROMPT:]), label) for words, label in films
    ]
    whole = [(prompt, f" {rest}", label) for prompt, rest, label in parts if rest]
    endings = {side: cycle([rest for _, rest, label in whole if label == side]) for side in ("positive", "negative")}
    files = {
        "prompts": [{"prompt": prompt} for prompt, _, _ in parts],
        "reviews": [{"prompt": prompt, "completion": rest} for prompt, rest, _ in whole],
        # Both endings are other reviews', so that only their sentiment tells them apart.
        "pairs": [
            {"prompt": prompt, "chosen": next(endings["positive"]), "rejected": next(endings["negative"])}
            for prompt, _, _ in reversed(whole[::2])
        ],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    make_rows(*map(Path, sys.argv[1:]))
