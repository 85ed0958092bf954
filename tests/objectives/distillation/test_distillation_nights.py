"""Whole flows with a teacher: the gate, the report, feedback, sweeps, serving and erasing."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft.objectives.distillation.store import StudentStore
from regraft.system.folders import home

from classifiers import kind_rows
from teachers import flags, inputs_of, save_teacher, serve_teacher
from tiny import COLOURS, colour_rows, parity_rows, write_jsonl
from traced import trace

PERSON = "item 7 of Mallory Quince, Elm Street b"


def test_nights_with_a_teacher_behind_a_server(retrain, colours, regraft, config_file):
    texts = [{"text": row["text"]} for row in colour_rows(48)] + [{"text": PERSON}]
    with serve_teacher(lambda text: COLOURS["abc".index(text.strip()[-1])]) as (server, requests):
        settings = colours(data__train=str(write_jsonl(Path("texts.jsonl"), texts)), storage="bucket") | server
        write_jsonl(Path(settings["data.eval"]), [{"text": row["text"]} for row in colour_rows(36, start=100)])
        with pytest.raises(Exception, match=r"lora.targets"):
            retrain(settings | {"lora.targets": "nothing"})
        assert not requests
        first = retrain(settings)
        assert (first["gate"]["outcome"], len(requests)) == ("promoted", 85)
        assert first["gate"]["reason"].endswith(
            "All of these rows are model-labelled, so the gate measures only agreement with the teacher."
        )
        assert first["findings"] == {"model_labelled_rows": 49, "text_only": True}
        assert "supplied text alone" in Path(first["run_dir"], "report.html").read_text()
        assert regraft("predict", "models:/tiny@champion", "item 900 c")["predictions"][0]["prediction"] == "blue"
        alone = regraft("evaluate", first["merged_dir"], config_file, *flags(settings))
        assert alone["metrics"]["candidate"] == pytest.approx(first["metrics"]["candidate"])
        assert retrain(settings)["skipped"]

        erased = regraft("erase", "tiny", write_jsonl(Path("request.jsonl"), [{"text": PERSON}]), "--yes")
        files = [path for root in (home(), Path("bucket")) for path in root.rglob("*") if path.is_file()]
        assert (erased["versions"], [path for path in files if b"Mallory" in path.read_bytes()]) == ([1], [])
        write_jsonl(Path(settings["data.eval"]), [*colour_rows(30, start=100), {"text": "item 200 a"}])
        second = retrain(settings | {"gate.hold_suspicious": False})
    assert (second["data"]["train_rows"], len(requests)) == (48, 86)
    assert "1 of the 31 rows are model-labelled" in second["gate"]["reason"]


def test_the_report_sets_the_student_beside_the_base_with_and_without_the_context(retrain, base):
    result = retrain({"distill.context": "Say whether the number is even.", "train.max_steps": 2})
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    system, total, count = tokenizer.encode("<|im_start|>system\nSay whether the number is even.<|im_end|>\n"), 0, 0
    for row in parity_rows(7, start=100):
        prompt = system + tokenizer.encode(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")
        answer = tokenizer.encode(row["completion"] + "<|im_end|>")
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss.item() * len(answer), count + len(answer)
    found, page = result["findings"], Path(result["run_dir"], "report.html").read_text()
    assert (found["base_with_context"]["loss"], found["tokens_saved"]) == pytest.approx(
        (total / count, len(system)), rel=1e-4
    )
    assert (found["student"], found["base"]) == (result["metrics"]["candidate"], result["metrics"]["base"])
    assert f"a request is {len(system)} tokens shorter" in page
    assert f"<th>Base, with it</th><td>{total / count:.4g}</td>" in page
    assert "model-labelled" not in result["gate"]["reason"]


def test_a_sweep_and_an_incremental_night(retrain, regraft, config_file, tmp_path):
    rows = [{"prompt": row["prompt"]} for row in parity_rows(44)]
    settings = {
        "data.train": str(write_jsonl(Path("rows.jsonl"), rows[:40])),
        "data.eval": None,
        "data.eval_fraction": 0.3,
    }
    settings |= {"distill.teacher": str(save_teacher(tmp_path / "teacher")), "distill.max_new_tokens": 4}
    gate = retrain(nightly := settings | {"gate.min_gain": -9, "retrain.incremental": True, "evaluate.metrics": []})[
        "gate"
    ]
    assert gate["promoted"], gate["reason"]
    write_jsonl(Path("rows.jsonl"), rows)
    assert retrain(nightly)["train"]["kind"] == "incremental"
    swept = regraft("sweep", config_file, *flags(settings), "--sweep.space.distill.answer_weight=[0,0.5]")
    assert [trial["status"] for trial in swept["trials"]] == ["ok", "ok"]
    assert "would change the rows" in regraft(
        "sweep", config_file, *flags(settings), "--sweep.space.distill.max_new_tokens=[1,2]", status=2
    )


def test_a_correction_replaces_an_unanswered_row_and_is_not_overruled_by_the_teacher(config_file, inline_jobs):
    trace({"prompt": "question 1"}, "wrong", correction="right")
    rows = write_jsonl(Path("rows.jsonl"), [{"prompt": f"question {n}"} for n in range(3)])
    settings = {"data.train": [str(rows), {"traces": "tiny"}], "data.eval_fraction": 0, "distill.context": "Be odd"}
    inputs = inputs_of(config_file, settings | {"distill.max_new_tokens": 3})
    store = StudentStore(inputs.data.folder)
    assert ([len(store[at].sequences) for at in range(len(store))], inputs.completed.calls[0].new) == ([1, 1, 0], 2)


def test_a_classifiers_gate_says_that_its_rows_are_model_labelled(retrain, encoder):
    labels = {row["text"]: row["label"] for row in kind_rows(90)}
    rows = write_jsonl(Path("rows.jsonl"), [{"text": text} for text in labels])
    settings = {"task": "classification", "model.base": str(encoder), "data.train": str(rows), "data.eval": None}
    with serve_teacher(labels.get) as (server, _):
        result = retrain(settings | server | {"distill.labels": "fruit,water,rock", "data.eval_fraction": 0.3})
    assert (result["gate"]["outcome"], "only agreement with the teacher" in result["gate"]["reason"]) == (
        "promoted",
        True,
    )
    outcomes = map(json.loads, Path(result["run_dir"], "eval", "candidate.jsonl").read_text().splitlines())
    assert {(one["is_model_labelled"], one["reference"] == labels[one["prompt"]]) for one in outcomes} == {(True, True)}
