import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft import InputError, RegraftError
from regraft.evaluation import runner
from regraft.evaluation.results import EvalFolder
from regraft.evaluation.runner import ensure_evaluated
from regraft.forward.paths import FastPath, PlainPath
from regraft.inference.eval_model import count_processes
from regraft.inference.generation import choose_path, generate
from regraft.inference.label_scoring import choose
from regraft.inference.loading import within_memory
from regraft.lora.lookup import LoadOptions
from regraft.models.metadata import TrainedRows
from regraft.objectives.sft.evaluation import formats_for
from regraft.registry.lookup import locate
from regraft.runs.run import ensure_merged
from regraft.system import hardware
from regraft.system.folders import home

from reference import completion_sequences, mean_loss
from tiny import CHATML, COLOURS, chat, colour_rows, parity_rows, save_base, write_jsonl

EVAL_ROWS = parity_rows(7, start=100)


@pytest.fixture
def evaluate(plan, train):
    def carry_out(*rows, **settings):
        run = train(plan(*rows, **settings))
        ensure_merged(run)
        models = {"candidate": run.folder.merged, "base": run.base.folder}
        ensure_evaluated(
            {role: locate(str(path), LoadOptions()) for role, path in models.items()}, run.eval_sets, run.folder.eval
        )
        return run, scores(run).metrics

    return carry_out


def scores(run, set_name=None):
    return EvalFolder(root=run.folder.eval).scores(set_name)


def outcomes(run, name="candidate"):
    return [json.loads(line) for line in (run.folder.eval / f"{name}.jsonl").read_text().splitlines()]


def greedy(folder, prompt, max_new_tokens):
    """One row, one token at a time, with no cache and no padding."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids, answer = tokenizer(prompt).input_ids, []
    while len(answer) < max_new_tokens and len(ids + answer) < model.config.max_position_embeddings:
        token = model(torch.tensor([ids + answer])).logits[0, -1].argmax().item()
        if token == tokenizer.eos_token_id:
            break
        answer.append(token)
    return tokenizer.decode(answer)


@pytest.mark.parametrize("new_tokens", [[], ["really"]])
def test_loss_and_perplexity_equal_a_row_by_row_computation(evaluate, base, new_tokens):
    run, metrics = evaluate(evaluate__metrics="perplexity", model__new_tokens=new_tokens)
    for name, folder in {"candidate": run.folder.merged, "base": base}.items():
        sequences = completion_sequences(AutoTokenizer.from_pretrained(folder), EVAL_ROWS)
        loss = mean_loss(AutoModelForCausalLM.from_pretrained(folder), sequences).item()
        tokens = sum(row["label_tokens"] for row in outcomes(run, name))
        per_byte = {"loss_per_byte": loss * tokens / sum(len(row["completion"]) + 1 for row in EVAL_ROWS)}
        expected = {"loss": loss, "perplexity": math.exp(loss)} | (per_byte if new_tokens else {})
        assert metrics[name] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("gpt2", {"n_positions": 30})])
def test_batched_answers_equal_plain_greedy_decoding(evaluate, tmp_path, family, settings):
    base = save_base(tmp_path / "base", family, **settings)
    (base / "generation_config.json").write_text(json.dumps({"do_sample": True, "repetition_penalty": 5.0}))
    run, _ = evaluate(model__base=base, evaluate__max_new_tokens=12)
    for name, folder in {"candidate": run.folder.merged, "base": base}.items():
        assert [row["prediction"] for row in outcomes(run, name)] == [
            greedy(folder, row["prompt"], 12) for row in EVAL_ROWS
        ]


def test_exact_match_is_the_share_of_chats_whose_last_answer_is_right(evaluate):
    rows = [chat("A", "no", "B", "yes"), chat("C", "yes")]
    write_jsonl(Path("chats.jsonl"), [*rows, chat("C", "yes, but")])
    run, metrics = evaluate(rows, data__eval="chats.jsonl", train__max_steps=80)
    assert (metrics["candidate"]["exact_match"], metrics["base"]["exact_match"]) == (2 / 3, 0)
    assert [(row["prediction"], row["in_training"]) for row in outcomes(run)] == [("yes", True)] * 3


def test_a_limit_picks_the_same_rows_in_any_order(evaluate):
    def chosen(rows, limit):
        write_jsonl(Path("eval.jsonl"), rows)
        return {row["prompt"] for row in outcomes(evaluate(evaluate__limit=limit)[0])}

    three, four = chosen(EVAL_ROWS, 3), chosen(EVAL_ROWS[::-1], 4)
    assert (len(three), len(four), three < four) == (3, 4, True)


def test_documents_are_scored_by_loss_and_no_rows_by_nothing(evaluate):
    documents = [{"text": f"document {n} " * 9} for n in range(8)]
    assert set(evaluate(documents, data__max_length=16)[1]["candidate"]) == {"loss", "perplexity"}
    run, metrics = evaluate(documents, data__eval_fraction=0)
    assert metrics == {"candidate": {}, "base": {}}
    assert any("will not be evaluated" in warning for warning in run.data.summary.warnings)


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4}), ("mamba", {})]
)
@torch.no_grad()
def test_rows_that_stop_leave_the_batch_and_change_no_other_answer(tmp_path, family, settings):
    model = AutoModelForCausalLM.from_pretrained(save_base(tmp_path, family, initializer_range=0.5, **settings)).eval()
    prompts, stops = [[100 + n] * (1 + n % 4) + [9] for n in range(24)], list(range(0, 280, 9))

    def one_by_one(ids):
        for length in range(12):
            ids = [*ids, model(torch.tensor([ids])).logits[0, -1].argmax().item()]
            if ids[-1] in stops:
                return ids[len(ids) - 1 - length : -1], False
        return ids[-12:], True

    expected, sizes = [one_by_one(prompt) for prompt in prompts], []
    path = choose_path(model, prompts)
    assert isinstance(path, PlainPath) == (family == "mamba")
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    (found,) = generate(path, prompts + prompts[:5], 12, stops)
    assert [(found[at].ids, found[at].cut_short) for at in range(29)] == expected + expected[:5]
    assert {cut_short for _, cut_short in expected} == {True, False}
    assert max(sizes) == 24 > sizes[-1]


@pytest.mark.parametrize("path", [PlainPath, lambda model: FastPath(model, in_chunks=True)], ids=["plain", "fast"])
@torch.no_grad()
def test_the_likeliest_label_is_that_of_scoring_every_one(tmp_path, path):
    model = AutoModelForCausalLM.from_pretrained(save_base(tmp_path, initializer_range=0.5)).eval()
    labels = [[first, *rest, 2] for first in (50, 60, 70) for rest in ([], [51], [52], [52, 53], [52, 54])]
    prompts = [[100 + n] * (1 + n % 4) for n in range(20)]

    def likelihood(prompt, label):
        return -len(label) * mean_loss(model, [(prompt + label, [-100] * len(prompt) + label)])

    expected = {at: max(range(15), key=lambda n: likelihood(prompt, labels[n])) for at, prompt in enumerate(prompts)}
    assert {at: number for batch in choose(path(model), prompts, labels) for at, number in batch.items()} == expected
    assert len(set(expected.values())) > 2


def test_labels_come_from_all_rows_and_answers_that_are_cut_short_are_counted(evaluate, colours, base):
    settings = {"metrics": "macro_f1,choice_accuracy", "limit": 1, "max_new_tokens": 9, "labels": "x"}
    run, metrics = evaluate(**colours(**{f"evaluate__{key}": value for key, value in settings.items()}))
    details = scores(run).details
    assert (metrics["candidate"]["macro_f1"], details["candidate"].labels.no_label, details["candidate"].cut_short) == (
        1,
        0,
        0,
    )
    assert (details["base"].labels.no_label, details["base"].cut_short) == (1, 1)
    (row,), model, tokenizer = (
        outcomes(run, "base"),
        AutoModelForCausalLM.from_pretrained(base),
        AutoTokenizer.from_pretrained(base),
    )

    def cost(label):
        ((ids, labels),) = completion_sequences(tokenizer, [{"prompt": row["prompt"], "completion": label}])
        return mean_loss(model, [(ids, labels)]) * (len(labels) - labels.count(-100))

    assert row["choice"] == min([*COLOURS, "x"], key=cost)


def test_each_set_is_read_in_its_own_columns_with_its_own_metrics(evaluate, colours):
    sets = {
        "alike": str(write_jsonl(Path("alike.jsonl"), colour_rows(3, start=500))),
        "sums": {
            "path": str(write_jsonl(Path("sums.jsonl"), [{"q": "1+1", "a": "#### 2"}])),
            "prompt": "{q}=",
            "completion": "{a}",
            "metrics": "final_number",
        },
        "prose": str(write_jsonl(Path("prose.jsonl"), [{"text": "the quick brown fox"}])),
    }
    run, _ = evaluate(
        **colours(
            evaluate__sets=sets,
            evaluate__metrics="chrf",
            gate__guards=[{"metric": "json_valid", "set": "sums", "floor": 0}],
        )
    )
    assert {name: list(scores(run, name).metrics["base"]) for name in sets} == {
        "alike": ["loss", "chrf"],
        "sums": ["loss", "final_number", "json_valid"],
        "prose": ["loss", "perplexity"],
    }
    assert [outcomes(run, f"sets/{name}/candidate")[0]["prompt"] for name in ("alike", "sums")] == [
        "item 500 c\n",
        "1+1=",
    ]


def test_every_template_is_scored_and_a_trained_model_is_judged_in_its_own(evaluate, colours):
    settings = colours(evaluate__metrics="perplexity", evaluate__templates={"a": "{text}?", "b": "Is {text} "})
    run, metrics = evaluate(**settings)
    base, candidate = scores(run).details["base"], scores(run).details["candidate"]
    assert (list(base.templates), list(candidate.templates)) == (["data", "a", "b"], ["trained", "a", "b"])
    ranked = sorted(base.templates, key=lambda name: base.templates[name]["perplexity"])
    assert (base.template, metrics["base"]) == (ranked[0], base.templates[ranked[0]])
    run, metrics = evaluate(**settings | {"evaluate.template": ranked[-1]})
    assert (metrics["base"], metrics["candidate"]) == (base.templates[ranked[-1]], candidate.templates["trained"])
    assert outcomes(run, "candidate.b")[0]["prompt"] == "Is item 100 b "


def test_rows_that_are_shared_among_processes_get_the_outcomes_of_one(evaluate, monkeypatch):
    settings = {"evaluate__metrics": "exact_match,choice_accuracy"}
    run, _ = evaluate(**settings)
    alone = outcomes(run)
    for folder in (run.folder.eval, home("cache", "outcomes")):
        shutil.rmtree(folder)
    monkeypatch.setattr(runner, "count_processes", lambda eval_models: 2)
    shared = outcomes(evaluate(**settings)[0])
    assert [row["loss_sum"] for row in shared] == pytest.approx([row["loss_sum"] for row in alone], rel=1e-5)
    for field in ("row_id", "prediction", "choice"):
        assert [row[field] for row in shared] == [row[field] for row in alone]


@pytest.mark.parametrize(("gpus", "generation", "processes"), [(0, 8, 1), (4, 8, 4), (4, 7, 1)])
def test_each_gpu_gets_a_copy_of_a_model_that_fits(base, monkeypatch, gpus, generation, processes):
    """In bf16 it fits, but older GPUs run it in fp32."""
    room = 3 * AutoModelForCausalLM.from_pretrained(base).num_parameters()
    monkeypatch.setattr(hardware, "gpu_count", lambda: gpus)
    monkeypatch.setattr(hardware, "gpu_memory", lambda: room)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda number: (generation, 0))
    assert count_processes([locate(str(base), LoadOptions())]) == processes


def test_a_model_that_is_spread_over_devices_scores_like_a_whole_one(regraft, config_file, base, tmp_path, monkeypatch):
    """Main memory and the disk stand in for two devices."""
    whole = regraft("evaluate", base, config_file)["metrics"]
    for folder in (home("evaluations"), home("cache", "outcomes")):
        shutil.rmtree(folder)
    places = {f"model.{part}": "cpu" for part in ("embed_tokens", "rotary_emb", "layers.0", "norm")}
    spread = {"device_map": places | {"model.layers.1": "disk", "lm_head": "cpu"}, "offload_folder": tmp_path / "disk"}
    model = AutoModelForCausalLM.from_pretrained(base, **spread)
    assert any(weight.is_meta for weight in model.parameters())
    monkeypatch.setattr("regraft.inference.loading.load_model", lambda *_: model)
    assert regraft("evaluate", base, config_file)["metrics"]["candidate"] == pytest.approx(whole["candidate"], rel=1e-5)


def test_no_model_is_run_again_for_another_metric_or_order(evaluate, monkeypatch):
    first = evaluate()[1]
    monkeypatch.setattr(runner, "run_job", None)
    write_jsonl(Path("eval.jsonl"), EVAL_ROWS[::-1])
    again = evaluate(evaluate__metrics="token_f1,exact_match")[1]
    assert again["base"] == first["base"] | {"token_f1": again["base"]["token_f1"]}


def test_tool_calls_are_read_back_from_the_chat_template(evaluate):
    def calling(question, *names):
        calls = [{"function": {"name": name, "arguments": '{"n": 1}'}} for name in names]
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "tool_calls": calls}]}

    write_jsonl(Path("calls.jsonl"), rows := [calling("A", "up", "down"), chat("B", "no")])
    run, _ = evaluate(rows, data__eval="calls.jsonl", evaluate__metrics="tool_call", evaluate__max_new_tokens=3)
    assert [row["scores"]["tool_call"] for row in outcomes(run, "base")] == [0, 1]
    unreadable = (
        "{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}call {{ c.function.name }}{% endfor %}<|im_end|>{% endfor %}"
    )
    with pytest.raises(InputError, match=r"calls.jsonl line 1: tool_call cannot read the calls"):
        evaluate(rows, data__eval="calls.jsonl", evaluate__metrics="tool_call", data__chat_template=unreadable)


def test_a_batch_that_does_not_fit_is_halved_in_order():
    def double(batch):
        if sum(batch) > 9:
            raise torch.OutOfMemoryError
        return [2 * number for number in batch]

    assert within_memory(double, [1, 2, 3, 4, 5, 9, 6]) == [2, 4, 6, 8, 10, 18, 12]
    with pytest.raises(RegraftError, match="on one evaluation row"):
        within_memory(double, [1, 10])


def test_no_answer_metric_sees_the_thinking(evaluate):
    thinking = CHATML.replace(
        "{{ m.content }}", "{% if m.role == 'assistant' %}<think>\n</think>\n\n{% endif %}{{ m.content }}"
    )
    write_jsonl(Path("chats.jsonl"), rows := [chat("A", "1")])
    settings = {"data__eval": "chats.jsonl", "data__chat_template": thinking, "train__max_steps": 80, "lora__rank": 16}
    run, metrics = evaluate(rows, **settings, evaluate__metrics="json_valid,macro_f1,choice_accuracy")
    assert [outcomes(run)[0][key] for key in ("thinking", "prediction", "reference")] == ["<think>\n</think>", "1", "1"]
    assert [metrics["candidate"][name] for name in ("json_valid", "macro_f1", "choice_accuracy")] == [1, 1, 1]


def test_a_model_keeps_its_layout_and_system_prompt_when_the_config_moves_on(plan):
    rows = [{"instruction": "Classify", "input": f"card {n}", "output": "lost"} for n in range(2)]
    write_jsonl(Path("alpaca.jsonl"), rows)
    sums = {
        "path": str(write_jsonl(Path("sums.jsonl"), [{"q": "1+1", "a": "2"}])),
        "prompt": "{q}",
        "completion": "{a}",
    }
    old = plan(rows, data__eval="alpaca.jsonl", data__system="Old")
    templates = {"data__prompt": "Task: {instruction} {input}", "data__completion": "It is {output}"}
    new = plan(rows, data__eval="alpaca.jsonl", data__system="New", evaluate__sets={"sums": sums}, **templates)
    champion = locate(str(old.base.folder), LoadOptions()).model_copy(update={"metadata": old.metadata})
    held_out, other_set = (formats_for(champion, eval_set)["trained"] for eval_set in new.eval_sets)
    assert (held_out, other_set.system, other_set.prompt) == (old.metadata.prompt_format, "Old", "{q}")
    assert TrainedRows(new.data.folder).hashes.tolist() == TrainedRows(old.data.folder).hashes.tolist()
