"""GGUF exports in llama.cpp and Ollama, beside `regraft predict`: the figures of docs/exports.md.

Usage: python benchmarks/gguf_answers.py DATA

It trains a completion and a chat model on ten of Banking77's intents, in REGRAFT_HOME.
It needs llama.cpp and Ollama on the PATH.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from serving import BASE, free_port

from regraft.inference.loading import LoadedModel
from regraft.inference.prediction import PromptBuilder
from regraft.lora.lookup import LoadOptions
from regraft.registry.lookup import locate

MODELS = {
    "completion": {"prompt": "{text}\nIntent:", "completion": " {category}"},
    "chat": {"prompt": "{text}", "completion": "{category}", "system": "Name the intent."},
}
INTENTS, ROWS, NEW_TOKENS = 10, 100, 24


def command(*words: object) -> Any:
    whole = [sys.executable, "-m", "regraft", *map(str, words), "--json"]
    return json.loads(subprocess.run(whole, check=True, stdout=subprocess.PIPE).stdout)


def write_rows(data: Path) -> list[str]:
    train, test = (list(csv.DictReader((data / f"banking77/{name}.csv").open())) for name in ("train_30shot", "test"))
    intents = sorted({row["category"] for row in train})[:INTENTS]
    train, test = ([row for row in rows if row["category"] in intents] for rows in (train, test))
    test = test[:: len(test) // ROWS][:ROWS]
    for name, rows in {"train": train, "test": test}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [row["text"] for row in test]


@contextmanager
def running(port: int, words: list[str], ready: str) -> Iterator[Any]:
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get(ready).is_success:
                        break
                time.sleep(0.2)
            yield lambda route, **body: client.post(route, json=body).raise_for_status().json()
    finally:
        process.terminate()
        process.wait()


def by_llama_cpp(name: str, texts: list[str]) -> Iterator[tuple[str, list[int]]]:
    port = free_port()
    with running(
        port, ["llama-server", "--model", f"{name}/{name}.gguf", "--port", str(port), "--offline"], "/health"
    ) as post:
        for messages in ([{"role": "user", "content": text}] for text in texts):
            answer = post("/v1/chat/completions", messages=messages, max_tokens=NEW_TOKENS)["choices"][0]["message"]
            prompt = post("/apply-template", messages=messages)["prompt"]
            yield answer["content"], post("/tokenize", content=prompt, add_special=True)["tokens"]


def by_ollama(name: str, texts: list[str]) -> Iterator[tuple[str, list[int]]]:
    """Its `context` is the prompt and the answer, tokenised together."""
    port = free_port()
    os.environ |= {
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(Path("ollama").absolute()),
        "OLLAMA_NO_CLOUD": "1",
    }
    with running(port, ["ollama", "serve"], "/") as post:
        subprocess.run(["ollama", "create", name, "--file", f"{name}/Modelfile"], check=True, capture_output=True)
        for text in texts:
            options = {"num_predict": NEW_TOKENS, "num_thread": len(os.sched_getaffinity(0))}
            found = post("/api/generate", model=name, prompt=text, stream=False, options=options)
            yield found["response"], found["context"][: found["prompt_eval_count"]]


def compare(name: str, texts: list[str]) -> None:
    data = {"train": "train.jsonl", "eval": "test.jsonl", **MODELS[name]}
    Path(f"{name}.yaml").write_text(
        json.dumps({"name": name, "model": {"base": BASE}, "data": data, "train": {"epochs": 2}})
    )
    run = command("run", f"{name}.yaml")["run_dir"]
    answers = command("predict", run, "--file=test.jsonl", f"--max-new-tokens={NEW_TOKENS}")["predictions"]
    loaded = LoadedModel(locate(run, LoadOptions()))
    builder = PromptBuilder(loaded.prompt_format, lambda asked: loaded.encoder_up_to(asked, 2**62))
    command("export", run, "--format=gguf", "--out", name)
    for title, ask in {"llama.cpp": by_llama_cpp, "Ollama": by_ollama}.items():
        found = list(zip(ask(name, texts), answers, texts, strict=True))
        same = sum(text.strip() == own["prediction"].strip() for (text, _), own, _ in found)
        alike = sum(ids == builder.prompt_ids(text, "") for (_, ids), _, text in found)
        print(f"| {name} | {title} | same answer {same} of {len(texts)} | same token ids {alike} |", flush=True)
    for kind in ("q8_0", "q4_k_m") * (name == "chat"):
        scores = command("export", run, "--format=gguf", "--quantize", kind, "--out", name)["scores"]
        print(f"| {name} | {kind} | {scores} |")


def main() -> None:
    data = Path(sys.argv[1]).absolute()
    os.environ["REGRAFT_HOME"] = str(Path(os.environ.get("REGRAFT_HOME", ".regraft")).absolute())
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        texts = write_rows(data)
        for name in MODELS:
            compare(name, texts)


if __name__ == "__main__":
    main()
