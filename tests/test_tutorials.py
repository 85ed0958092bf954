"""Each tutorial is run from its own text."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft

from places import ROOT
from servers import copy_prefect_database, free_port, running
from tiny import byte_tokenizer, chat, save_base

_COMMAND = re.compile(r".*<<'END'\n(?:.*\n)*?END\n|.+\n")


def script_of(name):
    return "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "tutorials" / f"{name}.md").read_text(), re.S))


def follow(name):
    """As a shell would, on free ports, but regraft and Prefect are forked. Returns what was printed."""
    ports, printed = {port: str(free_port()) for port in ("8000", "4200")}, ""
    script = re.sub("|".join(ports), lambda found: ports[found[0]], script_of(name))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with ExitStack() as jobs:
        for line in _COMMAND.findall(script.replace("serve support", f"serve support --port {ports['8000']}")):
            is_ours = line.startswith(("regraft ", "prefect "))
            command = [sys.executable, "-m", *shlex.split(line.rstrip(" &\n"))] if is_ours else ["bash", "-ec", line]
            if line.startswith("export "):
                environment.update([line.split()[1].split("=")])
            elif line.startswith("kill "):
                jobs.close()
            elif line.endswith("&\n"):
                jobs.enter_context(running(command, Path(f"{uuid.uuid4().hex}.log"), environment=environment))
            else:
                done = subprocess.run(
                    command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL
                )
                assert done.returncode == 0, f"{printed}{line}{done.stdout}{done.stderr}"
                printed += done.stdout + done.stderr
    return printed


@pytest.mark.slow
def test_a_classifier_then_feedback_then_a_schedule(encoder, monkeypatch, tmp_path):
    shutil.copytree(encoder, "sentence-transformers/all-mpnet-base-v2")  # A folder wins over a hub id.
    assert '"confidence"' in follow("classifier")
    assert "added 1" in follow("feedback")
    (prefect_home := tmp_path / "prefect").mkdir()
    copy_prefect_database(prefect_home)
    monkeypatch.setenv("PREFECT_HOME", str(prefect_home))
    monkeypatch.setenv("PREFECT_UI_ENABLED", "false")
    monkeypatch.setenv("PREFECT_WORKER_QUERY_SECONDS", "1")
    follow("schedule")
    status = regraft.status("support")
    assert (len({night.run for night in status.nights}), bool(status.next_night_due)) == (3, True)


def save_instruct_model(folder):
    """The gate refuses answers that never end, and a few steps of an adapter do not teach a random model that."""
    model = AutoModelForCausalLM.from_pretrained(save_base(folder))
    tokenizer, optimizer = byte_tokenizer(), torch.optim.Adam(model.parameters(), 0.005)
    for line in (ROOT / "configs" / "demo" / "train.csv").read_text().splitlines():
        turns = chat(line, f"Thank you. Our {line.rpartition(',')[2]} team will call you today.")["messages"]
        ids = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)


@pytest.mark.slow
def test_a_chat_model():
    save_instruct_model(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    printed = follow("chat")
    assert ("rouge_l" in printed, printed.count("Starting Prefect.")) == (True, 1)
    assert Path("served/model.safetensors").is_file()


@pytest.mark.installed
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_first_tutorial_as_written_where_regraft_is_installed(source, tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    package = f"git+file://{tmp_path / 'clone'}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone"], check=True)
        (package,) = Path("dist").absolute().glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    subprocess.run(
        ["venv/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", package], check=True
    )
    shutil.rmtree("clone")
    (work := tmp_path / "work").mkdir()
    for_tests = ("PYTHONPATH", "REGRAFT_HOME", "OMP_NUM_THREADS", "DS_ACCELERATOR", "TRITON_INTERPRET")
    environment = {name: value for name, value in os.environ.items() if name not in for_tests}
    script = f". {tmp_path}/venv/bin/activate\n{script_of('classifier')}"
    with subprocess.Popen(
        ["bash", "-ec", script], cwd=work, env=environment, stdout=subprocess.PIPE, text=True
    ) as shell:
        assert '"label":"card_arrival"' in shell.communicate()[0].replace(" ", "")
    assert shell.returncode == 0
