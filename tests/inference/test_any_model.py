"""`regraft evaluate` and `regraft predict`, on every kind of model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from transformers import AutoTokenizer

from regraft import InputError
from regraft.cli.main import main
from regraft.data.rows import Row
from regraft.data.tokenize import Encoder
from regraft.evaluation.results import EvalFolder
from regraft.inference.prediction import PromptBuilder
from regraft.models.metadata import PromptFormat

from servers import serve_hub
from tiny import chat, colour_rows, write_jsonl


def printed(capsys, *words):
    capsys.readouterr()
    assert main(list(map(str, words))) == 0
    return capsys.readouterr().out


def test_evaluate_scores_a_model_however_it_is_named_as_the_run_did(plan, finish, colours, capsys, use_hub, base):
    run = plan(**colours(model__new_tokens="item"))
    finish(run)
    expected = {
        role: pytest.approx({name: values[name] for name in ("loss", "exact_match")}, rel=1e-4)
        for role, values in EvalFolder(root=run.folder.eval).scores().metrics.items()
    }

    def evaluated(model, *more):
        return json.loads(printed(capsys, "evaluate", model, "--json", "--data.eval=colours.jsonl", *more))["metrics"][
            "candidate"
        ]

    other_prompt = ["--data.prompt=Unheard of: {text}", "--data.completion={label}"]
    for model in (run.name, run.folder.root, run.folder.adapter, shutil.copytree(run.folder.merged, "copy")):
        assert evaluated(model) == evaluated(model, *other_prompt) == expected["candidate"]
    dtypes = set()
    with register_module_forward_hook(lambda _, __, output: dtypes.add(getattr(output, "dtype", None))):
        half = evaluated(run.name, "--dtype=bf16")["loss"]
    assert (half, dtypes - {None}) == (pytest.approx(evaluated(run.name)["loss"], rel=0.05), {torch.bfloat16})
    with serve_hub("org/tiny", base) as url:
        use_hub(url)
        assert evaluated("org/tiny", "--data.prompt={text}\n", "--data.completion={label}") == expected["base"]


def test_evaluate_holds_out_the_rows_that_a_run_of_the_config_does(plan, finish, config_file, capsys):
    run = plan(data__eval=None, data__eval_fraction=0.3)
    finish(run)
    output = printed(capsys, "evaluate", run.name, config_file, "--data.eval=null", "--data.eval_fraction=0.3")
    folder = Path(output.split()[-1])
    assert (folder / "candidate.jsonl").read_text() == (run.folder.eval / "candidate.jsonl").read_text() != ""


def test_predict_answers_a_text_and_files_in_the_trained_format(plan, train, colours, capsys):
    adapter = train(plan(**colours())).folder.adapter
    assert printed(capsys, "predict", adapter, "--dtype", "fp32", "item 100 b") == "green\n"
    rows = colour_rows(3, start=100)
    Path("lines.txt").write_text("".join(f"{row['text']}\r\n\r\n" for row in rows))
    for file in ("lines.txt", write_jsonl(Path("rows.jsonl"), [{"text": row["text"]} for row in rows])):
        lines = printed(capsys, "predict", adapter, "--file", file).splitlines()
        assert [json.loads(line)["prediction"] for line in lines] == [row["label"] for row in rows]
    (short,) = json.loads(printed(capsys, "predict", adapter, "item 100 b", "--max-new-tokens=1", "--json"))[
        "predictions"
    ]
    assert (short["cut_short"], "green".startswith(short["prediction"])) == (True, True)


@pytest.mark.parametrize(
    ("settings", "given", "row"),
    [
        (
            {"task": "completion", "prompt": "Q: {q}\n", "completion": "{a}"},
            "Hi<|im_end|>",
            {"q": "Hi<|im_end|>", "a": "x"},
        ),
        (
            {"task": "completion", "prompt": "{p}/{q}", "completion": "{a}"},
            '{"p": 1, "q": "b"}',
            {"p": 1, "q": "b", "a": "x"},
        ),
        (
            {"task": "completion", "prompt": "{q.0}", "completion": "{a.b}"},
            {"q": ["Hi"]},
            {"q": ["Hi"], "a": {"b": "x"}},
        ),
        ({"task": "completion"}, "Hi", {"prompt": "Hi", "completion": "x"}),
        ({"task": "chat", "system": "Be brief"}, "Hi", chat("Hi", "x")),
        ({"task": "chat"}, chat("A", "B", "C"), chat("A", "B", "C", "x")),
        ({"task": "chat"}, chat("A", "B", "C", "D"), chat("A", "B", "C", "x")),
        ({"task": "chat"}, {"instruction": "A", "input": "B"}, {"instruction": "A", "input": "B", "output": "x"}),
    ],
)
def test_a_question_gets_the_very_tokens_that_training_put_before_its_answer(base, settings, given, row):
    tokenizer, prompt_format = AutoTokenizer.from_pretrained(base), PromptFormat(**settings)
    (example,) = Encoder(tokenizer, prompt_format, 99).encode(Row(row, "")).examples
    prompt = PromptBuilder(prompt_format, lambda asked: Encoder(tokenizer, asked, 99)).prompt_ids(given, "TEXT")
    assert [*prompt, *tokenizer.encode("x"), tokenizer.eos_token_id] == example.input_ids


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({"task": "completion", "prompt": "{p}/{q}", "completion": "{a}"}, "Hi", "Give them as JSON"),
        ({"task": "completion", "prompt": "{q}", "completion": "{a}"}, {"p": 1}, "template needs the column 'q'"),
        ({"task": "completion"}, " ", "empty"),
        ({"task": "chat"}, chat("A", "B", "C" * 99), "longer than the model takes"),
        ({"task": "chat"}, {"text": "Hi"}, "none of the columns"),
        ({"task": "text"}, "C" * 99, "longer than the model takes"),
    ],
)
def test_a_question_that_cannot_be_asked_is_explained(base, settings, given, message):
    builder = PromptBuilder(
        PromptFormat(**settings), lambda asked: Encoder(AutoTokenizer.from_pretrained(base), asked, 40)
    )
    with pytest.raises(InputError, match=f"TEXT: .*{message}"):
        builder.prompt_ids(given, "TEXT")
