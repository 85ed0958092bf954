"""From the champion to an inference server."""

import json
import re
import shutil
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft.data.tokenize import Encoder
from regraft.errors import TransientError
from regraft.inference.prediction import PromptBuilder
from regraft.models.metadata import PromptFormat
from regraft.objectives.sft.serving import serving_template
from regraft.runs.run import ensure_merged
from regraft.serving.export import delivered
from regraft.system import folders, lease
from regraft.system.remote_storage import Remote, get_folder

from reference import assert_same_weights, weights_of
from servers import free_port, is_healthy, running
from tiny import CHATML, byte_tokenizer, save_base, sentencepiece_tokenizer

TEXTS = ["item 100 b", "item 101 c", "what?"]
QUOTED = 'Say "{text}" \\ {% é\n'


@pytest.fixture
def champion(plan, train, regraft, on_server):
    def promote(settings):
        ensure_merged(run := train(plan(**settings)))
        regraft("promote", run.folder.root)
        return run, f"models:/{on_server}@champion"

    return promote


def predicted(regraft, model):
    Path("texts.txt").write_text("\n".join(TEXTS))
    return [
        row["prediction"] for row in regraft("predict", model, "--file=texts.txt", "--max-new-tokens=12")["predictions"]
    ]


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("is_chat", [False, True])
def test_mlflow_serves_the_champion_as_predict_answers(champion, colours, regraft, tmp_path, is_chat):
    base = save_base(tmp_path / "base", tokenizer=sentencepiece_tokenizer())  # It adds a BOS of its own accord.
    _, address = champion(colours(model__base=base, data__system="Name the colour." if is_chat else None))
    expected = predicted(regraft, address)
    assert expected[:2] == ["green", "blue"]
    for folder in ("home", "base"):
        shutil.rmtree(folder)
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", address, "-p", port, "--env-manager", "local"]

    def ask(text):
        body = json.dumps({"max_tokens": 12} | ({"messages": user(text)} if is_chat else {"prompt": text})).encode()
        with urllib.request.urlopen(
            urllib.request.Request(f"{url}/invocations", body, {"Content-Type": "application/json"})
        ) as reply:
            choice = json.load(reply)[0]["choices"][0]
        return choice["message"]["content"] if is_chat else choice["text"]

    with running(
        command,
        tmp_path / "serve.log",
        lambda: is_healthy(url),
        {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"},
    ):
        assert list(map(ask, TEXTS)) == [answer.lstrip() for answer in expected]


@pytest.mark.parametrize("tokenizer", [byte_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize(
    "settings",
    [
        {"task": "completion"},
        {"task": "completion", "prompt": QUOTED, "completion": "{label}"},
        {"task": "chat", "system": QUOTED},
        {"task": "chat", "prompt": "{text}, {text}?", "completion": "{label}", "chat_template_args": {"tone": None}},
    ],
    ids=str,
)
def test_the_served_template_gives_the_tokens_that_predict_does(tokenizer, settings):
    source = "\n{{ tone is defined }} {{ strftime_now('%Y') }}" + CHATML if settings["task"] == "chat" else None
    tokenizer, prompt_format = tokenizer(), PromptFormat(chat_template=source, **settings)
    expected = PromptBuilder(prompt_format, lambda asked: Encoder(tokenizer, asked, 999)).prompt_ids("the fox", "")
    template = serving_template(prompt_format, tokenizer)
    assert (
        tokenizer.apply_chat_template(user("the fox"), chat_template=template, add_generation_prompt=True)["input_ids"]
        == expected
    )


def test_an_export_is_stamped_and_answers_alike_through_transformers_and_regraft(champion, colours, regraft, base):
    run, address = champion(colours(data__system="fox", train__max_steps=120))
    expected, adapter = predicted(regraft, address), weights_of(run.folder.adapter)
    shutil.rmtree("home")
    command = regraft("export", address, "--adapter", "--out=lora")["serve_command"]
    assert f"--max-lora-rank 16 --lora-modules {run.config.name}={Path('lora').resolve()}" in command
    assert not Path("home/cache/versions").exists()
    assert_same_weights(weights_of(Path("lora")), adapter, tolerance=0)
    regraft("export", address, "--out=served/v{version}")

    stamp = {"format_version": 1, "name": run.config.name, "version": 1, "run": run.name}
    loaded = {
        "model": ("served/v1", AutoModelForCausalLM.from_pretrained("served/v1")),
        "adapter": ("lora", peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), "lora")),
    }
    for kind, (folder, model) in loaded.items():
        assert json.loads(Path(folder, "export.json").read_text()) == stamp | {"kind": kind}
        tokenizer = AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer.apply_chat_template(user(TEXTS[0]), add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(answer, skip_special_tokens=True) == expected[0] == "green"
        assert predicted(regraft, folder) == expected


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_dora": True}, "it is a DoRA adapter"),
        ({"modules_to_save": ["norm"]}, "it holds whole modules"),
        ({"trainable_token_indices": [1]}, "rows of the embedding matrices"),
        ({"init_lora_weights": "olora"}, "changes the base's weights"),
        ({"target_modules": ["lm_head"]}, "the whole tensor .*lm_head"),
    ],
)
def test_an_adapter_that_vllm_cannot_serve_is_refused_with_the_reason(regraft, base, settings, reason):
    config = peft.LoraConfig(**{"target_modules": ["q_proj"]} | settings)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained("adapter")
    assert re.search(f"{reason}.* without --adapter", regraft("export", "adapter", "--adapter", "--out=out", status=2))
    assert not Path("out").exists()


def test_export_refuses_what_it_cannot_do_and_replaces_no_one_elses_files(regraft, base, on_server, tmp_path):
    regraft("promote", base, f"--name={on_server}")
    assert "as a whole model" in regraft("export", f"models:/{on_server}/1", "--adapter", "--out=out", status=2)
    assert "models:/NAME@champion" in regraft("export", base, "--out=out/{version}", status=2)
    assert "is a file" in regraft("export", base, "--out=config.yaml", status=2)
    for taken in (base, tmp_path):
        assert "holds other files" in regraft("export", base, "--out", taken, status=2)


def deliver(out, version):
    with delivered(out) as staging:
        for name in ("config.json", "export.json", f"shard-{version}.safetensors", "tokenizer.json"):
            (staging / name).write_text(version)


def test_wherever_an_upload_breaks_off_a_server_finds_one_whole_export_or_none(tmp_path, monkeypatch):
    def failing_after(calls, work):
        def attempt(*arguments):
            if next(calls, None) is None:
                raise TransientError("The network is gone.")
            return work(*arguments)

        return attempt

    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.1)
    out, states = Remote.open(f"memory://{tmp_path}", "--out"), []
    while "finished" not in states:
        deliver(out, "old")
        assert out.files() == {
            "config.json",
            "export.json",
            "shard-old.safetensors",
            "tokenizer.json",
            folders.MANIFEST,
        }
        with monkeypatch.context() as patch:
            calls = iter(range(len(states)))
            for name in ("upload", "move_to", "delete"):
                patch.setattr(Remote, name, failing_after(calls, getattr(Remote, name)))
            try:
                deliver(out, "new")
                states.append("finished")
            except TransientError:
                states.append((out / "config.json").read())
        if version := (out / "config.json").read():
            assert {(out / name).read() for name in (f"shard-{version.decode()}.safetensors", "tokenizer.json")} == {
                version
            }
            assert (out / "export.json").read() in (version, None)
        deliver(out, "new")
        assert get_folder(out, tmp_path / "copy") is None
    assert list(dict.fromkeys(states)) == [b"old", None, b"new", "finished"]


def test_exports_to_one_url_take_turns(tmp_path):
    out = Remote.open(f"memory://{tmp_path}", "--out")
    with ThreadPoolExecutor(1) as pool:
        with delivered(out) as staging:
            second = pool.submit(deliver, out, "second")
            (staging / "export.json").write_text("first")
            assert not wait([second], timeout=1).done
        second.result()
    assert (get_folder(out, tmp_path / "copy"), (out / "export.json").read()) == (None, b"second")


def test_an_adapter_is_merged_for_an_export_of_the_whole_model(plan, train, regraft):
    run = train(plan())
    regraft("export", run.folder.adapter, "--out=out")
    ensure_merged(run)
    torch.testing.assert_close(
        *(load_file(folder / "model.safetensors") for folder in (Path("out"), run.folder.merged))
    )
