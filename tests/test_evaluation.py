import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft import RegraftError
from regraft.evaluation.jobs import Scores, ensure_evaluated
from regraft.evaluation.memory import within_memory
from regraft.runs.merging import ensure_merged

from reference import completion_sequences, mean_loss
from tiny import chat, parity_rows, save_base, write_jsonl

EVAL_ROWS = parity_rows(7, start=100)


@pytest.fixture
def evaluate(plan, train):
    def carry_out(*rows, **settings):
        run = train(plan(*rows, **settings))
        ensure_merged(run)
        ensure_evaluated(run.config.evaluate, run.data, run.base, run.folder.merged, run.folder.eval)
        return run, Scores.load(run.folder.eval / "scores.json").metrics

    return carry_out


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
        assert metrics[name] == pytest.approx({"loss": loss, "perplexity": math.exp(loss)}, rel=1e-5)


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


def test_a_batch_that_does_not_fit_is_halved_in_order():
    def double(batch):
        if sum(batch) > 9:
            raise torch.OutOfMemoryError
        return [2 * number for number in batch]

    assert within_memory(double, [1, 2, 3, 4, 5, 9, 6]) == [2, 4, 6, 8, 10, 18, 12]
    with pytest.raises(RegraftError, match="on one evaluation row"):
        within_memory(double, [1, 10])
