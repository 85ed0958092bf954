"""`python tests/stored/write.py NAME` keeps what this release stores as NAME.tar.xz, which later ones must open.

Run it when a format changes, and never replace an archive.
"""

import io
import os
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from servers import serve_hub
from tiny import colour_rows, save_base, write_jsonl

CONFIG = """\
name: stored
model: {base: org/tiny, new_tokens: [item]}
data: {train: train.jsonl, eval: eval.jsonl, prompt: "{text}\\n", completion: "{label}"}
lora: {rank: 4}
train: {max_steps: 40, batch_size: 8, lr: 0.01, eps: 1e-4, save_every: 35}
"""
LEFT_OUT = {"hub", "cache", "prefect", "debug.log", "environment.json", "mlflow.db"}


def run_once(root):
    save_base(root / "base")
    write_jsonl(root / "train.jsonl", colour_rows(48))
    write_jsonl(root / "eval.jsonl", colour_rows(24, start=100))
    (root / "config.yaml").write_text(CONFIG)
    with serve_hub("org/tiny", root / "base") as hub:
        settings = {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(root / "hub"), "REGRAFT_HOME": str(root / "home")}
        command = [sys.executable, "-m", "regraft", "run", "config.yaml"]
        subprocess.run(command, cwd=root, env=os.environ | settings, check=True)
    with closing(sqlite3.connect(root / "home" / "mlflow.db")) as database:
        (root / "mlflow.sql").write_text("\n".join(database.iterdump()))


def pack(root, archive):
    """With @ROOT@ in place of the folder, which MLflow and a result know by its absolute path."""
    for path in sorted(path for path in root.rglob("*") if path.is_file()):
        name = path.relative_to(root)
        if not any(part in LEFT_OUT or part.startswith(".") for part in name.parts):
            content, member = path.read_bytes().replace(bytes(root), b"@ROOT@"), tarfile.TarInfo(str(name))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_once(Path(scratch))
        with tarfile.open(Path(__file__).with_name(f"{sys.argv[1]}.tar.xz"), "x:xz") as out:
            pack(Path(scratch), out)
