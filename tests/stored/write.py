"""`python tests/stored/write.py VERSION` keeps what this release stores, which later ones must open.

It writes VERSION-models.tar.xz and VERSION-identities.json. Run it when a format changes, and never replace a file.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import yaml

import regraft  # noqa: F401 - before any other library, since it switches their telemetry off

sys.path.insert(0, str(Path(__file__).parents[1]))

from embedders import save_sentence_model, topic_rows
from forks import ForkServer
from pools import connected, create_pool
from servers import serve_models, serve_prefect, wait_until
from stored.archives import HERE, pack
from stored.identities import CONFIGS, identity_of
from tiny import chat, colour_rows, parity_rows, save_base, write_jsonl

COMMON = {
    "model": {"base": "org/tiny"},
    "data": {"train": "all.jsonl", "eval": "eval.jsonl", "prompt": "{text}\n", "completion": "{label}"},
    "lora": {"rank": 2, "alpha": 16, "targets": ["v_proj", "o_proj"]},  # Each changed matrix adds to the archive.
    "train": {"max_steps": 30, "batch_size": 8, "lr": 0.01, "eps": 1e-4},
    "evaluate": {"metrics": ["loss"]},  # So small a model never ends an answer, for which a guard would block it.
}
# What each model's config has in place of those sections.
MODELS = {
    "chat": {"data": {"train": "chats.jsonl", "eval": "held-chats.jsonl"}},
    "embedder": {
        "model": {"base": "org/encoder"},
        "data": {"train": "pairs.jsonl", "eval": "held-pairs.jsonl"},
        "lora": {"rank": 4, "alpha": 16, "targets": ["value", "attention.output.dense"]},
        "evaluate": {},
        "gate": {"min_gain": -1},
    },
    "continued": {"lora": COMMON["lora"] | {"rank": 3, "continue_from": "models:/continued@champion"}},
    "qlora": {"model": {"base": "org/tiny", "quantization": "nf4"}},
    "sets": {
        "evaluate": COMMON["evaluate"] | {"sets": {"other": "other.jsonl"}},
        "gate": {"guards": [{"metric": "loss", "set": "other", "max_drop": 0.5}]},
    },
    "challenger": {"gate": {"approval": "manual"}},
    "by-hand": {},
    "rollback": {},
    "mirror": {"storage": "storage"},
    "deployment": {},
}
FIRST_NIGHT = ["--data.train=half.jsonl", "--train.max_steps=8"]
CUT_SHORT = ["--train.max_steps=150", "--train.lr=0.001", "--train.save_every=1000"]
REGRAFT = [sys.executable, "-m", "regraft"]


def write_inputs():
    save_base(Path("models/tiny"), num_hidden_layers=1)
    save_sentence_model(Path("models/encoder"))
    files = {
        "all": colour_rows(48),
        "half": colour_rows(24),
        "eval": colour_rows(24, 100),
        "other": colour_rows(6, 200),
        "chats": chats(colour_rows(48)),
        "held-chats": chats(colour_rows(24, 100)),
        "parity": parity_rows(30),
        "pairs": topic_rows(48),
        "held-pairs": topic_rows(24, 100),
        "texts": [{"text": row["text"]} for row in colour_rows(30)],
    }
    for name, rows in files.items():
        write_jsonl(Path(f"{name}.jsonl"), rows)
    for name, own in MODELS.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump({"name": name} | COMMON | own))


def chats(rows):
    return [chat(row["text"], row["label"]) for row in rows]


def command(*words):
    return json.loads(subprocess.run([*REGRAFT, *words, "--json"], stdout=subprocess.PIPE, check=True).stdout)


def live_through_the_nights():
    """Returns what the tests compare with: each model's status, and its runs' results by their names."""
    results = [
        command("run", "continued.yaml", *FIRST_NIGHT, "--lora.rank=2"),
        command("run", "challenger.yaml", *FIRST_NIGHT, "--gate.approval=auto"),
        command("run", "rollback.yaml", *FIRST_NIGHT),
        unpromoted := command("run", "by-hand.yaml", *FIRST_NIGHT, "--gate.min_gain=100"),
        *(command("run", f"{name}.yaml") for name in MODELS),
    ]
    command("promote", unpromoted["run_dir"])
    command("rollback", "rollback")
    return {"results": {Path(result["run_dir"]).name: result for result in results}}


def cut_a_mirrored_run_short(prefect):
    before = set(Path("home/runs").iterdir())

    def histories():
        return [run / "steps.jsonl" for run in set(Path("home/runs").glob("mirror-*")) - before]

    with subprocess.Popen([*REGRAFT, "run", "mirror.yaml", *CUT_SHORT]) as flow:
        wait_until(lambda: any(file.exists() and file.read_text().count("\n") > 3 for file in histories()), pause=0.005)
        flow.send_signal(signal.SIGTERM)
    (history,), (flow_run,) = histories(), prefect.read_flow_runs(sort="START_TIME_DESC", limit=1)
    saved = {"run": history.parent.name, "step": history.read_text().count("\n"), "flow_run": str(flow_run.id)}
    return {"cut_short": saved | {"overrides": dict(word[2:].split("=") for word in CUT_SHORT)}}


def deploy(prefect):
    create_pool(prefect, "stored")
    spaces = {"retrain": [], "tune": ["--tune.space.train.zero=[0,1]"], "sweep": ["--sweep.space.train.lr=[0.01,0.02]"]}
    for flow, space in spaces.items():
        command("deploy", "deployment.yaml", "--pool=stored", "--cron=0 2 * * *", f"--flow={flow}", *space)
    return {name: prefect.request("POST", f"/{name}/filter").json() for name in ("flows", "deployments", "automations")}


def write(version, root, prefect_url):
    with connected(prefect_url) as prefect, ForkServer().in_use():
        facts = live_through_the_nights() | cut_a_mirrored_run_short(prefect) | deploy(prefect)
        facts["statuses"] = {name: command("status", name) for name in MODELS}
    Path("facts.json").write_text(json.dumps(facts))
    pack(root, HERE / f"{version}-models.tar.xz")
    identities = {name: {"config": config, "identity": identity_of(config)} for name, config in CONFIGS.items()}
    with (HERE / f"{version}-identities.json").open("x") as file:
        file.write(json.dumps(identities, indent=1) + "\n")


def main(version):
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as servers, chdir(scratch):
        write_inputs()
        with serve_models(Path(scratch, "models")) as hub, serve_prefect(Path(servers)) as prefect_url:
            places = {"HF_ENDPOINT": hub, "HF_HUB_CACHE": f"{scratch}/hub", "REGRAFT_HOME": f"{scratch}/home"}
            environment = os.environ | places | {"PREFECT_API_URL": prefect_url, "PREFECT_HOME": servers}
            # In a new process, since the hub's client reads its address when it is imported.
            subprocess.run([sys.executable, __file__, version, prefect_url], env=environment, check=True)


if __name__ == "__main__":
    write(sys.argv[1], Path.cwd(), sys.argv[2]) if sys.argv[2:] else main(sys.argv[1])
