"""Commands that need no Prefect server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from regraft.cli.main import main

from reference import completion_sequences
from tiny import parity_rows, write_jsonl


def test_check_prints_the_first_training_rows_in_file_order(config_file, base, capsys):
    assert main(["check", "--json", str(config_file), "--show", "4", "--train.lr", "1e-4", "--seed=3"]) == 0
    document = json.loads(capsys.readouterr().out)
    expected = completion_sequences(AutoTokenizer.from_pretrained(base), parity_rows(4))
    assert document["examples"] == [{"input_ids": ids, "labels": labels} for ids, labels in expected]
    config = document["config"]
    assert (config["train"]["lr"], config["seed"], config["task"]) == (1e-4, 3, "completion")
    assert (document["data"]["train_rows"], document["data"]["eval_rows"]) == (22, 7)


def test_check_marks_the_trained_tokens_and_shows_users_text_as_text(config_file, capsys):
    write_jsonl(Path("train.jsonl"), [{"prompt": "[red]Q\x1b\n", "completion": "A[/b]"}])
    assert main(["check", str(config_file)]) == 0
    assert "[red]Q\\x1b↵\n⟦A[/b]<|im_end|>⟧" in capsys.readouterr().out


def test_merge_prints_its_report(plan, train, tmp_path, capsys):
    run = train(plan())
    capsys.readouterr()
    assert main(["merge", str(run.folder.root), "--out", "merged", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert (document["merged_dir"], document["merge"]["top1_agreement"]) == (str(tmp_path / "merged"), 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run config.yaml --train.epoch=1", "Did you mean 'train.epochs'"),
        ("run config.yaml --train.lr", "needs a value"),
        ("run config.yaml --train.zero=4", "train.zero cannot be"),
        ("run config.yaml --data.train=a.yaml", "a.yaml does not exist"),
        ("run config.yaml --data.eval=config.yaml", "format of"),
        ("run config.yaml --data.max_length=2", "no rows are left"),
        ("run config.yaml --model.base=./nowhere", "is not a folder"),
        ("run train.jsonl", "train.jsonl line 2: not valid YAML"),
        ("check config.yaml --show=-1", "not a count"),
        ("merge . --out out", "has no adapter_config.json"),
        ("merge .", "--out"),
        ("run config.yaml --gate.metric=final_number", "eval.jsonl line 1: final_number finds no number"),
        ("run config.yaml --gate.metric=nowhere:score", "Cannot import nowhere"),
        ("run config.yaml --evaluate.sets.more=more.csv", "evaluate.sets.more: "),
        ("run config.yaml --evaluate.templates.ask={question}", "evaluate.templates.ask needs the column 'question'"),
        ("run config.yaml --storage=nope://bucket", "storage: nope://bucket cannot be opened"),
        ("deploy config.yaml --pool=gpus", "needs a Prefect server"),
        ("evaluate ./nowhere config.yaml", "./nowhere is not a folder"),
        ("evaluate .", "no rows to evaluate on"),
        ("evaluate models:/tiny config.yaml", "is no registry address"),
        ("predict .", "either a TEXT"),
        ("predict . hello", "has no config.json"),
        ("rollback ../tiny", "cannot be a name"),
        ("ui --port 99999", "Cannot listen"),
        ("trian", "invalid choice"),
    ],
)
def test_bad_input_gets_status_2_and_one_message_and_leaves_no_database(config_file, tmp_path, capsys, words, message):
    capsys.readouterr()
    assert main(words.split()) == 2
    output = capsys.readouterr()
    assert (output.out, f"\n{output.err}".count("\nError: "), "Traceback" in output.err) == ("", 1, False)
    assert message in output.err.splitlines()[-1]
    assert not (tmp_path / "home" / "prefect").exists()
    assert not (tmp_path / "home" / "mlflow.db").exists()


def test_a_config_error_waits_for_no_heavy_library(config_file):
    script = "import sys; from regraft.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "run", config_file, "--lr=1"], capture_output=True, text=True)
    assert "Did you mean" in done.stderr
    assert {"torch", "transformers", "prefect", "mlflow", "pyarrow"}.isdisjoint(done.stdout.split())
