"""Rows that join and leave a batch get the answers that they would get alone."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import TopPLogitsWarper

from regraft.errors import OutOfMemoryError
from regraft.inference.batching import Batch, Draft, sample
from regraft.inference.prefill import prefill
from regraft.inference.scheduling import MODEL_THREAD, Pooled, Scheduler
from regraft.inference.streaming import Detokenizer, Piece, Sampling, until_a_stop

from families import load_own_class, save_family
from servers import wait_until
from tiny import byte_tokenizer, sentencepiece_tokenizer

STOP = 2
PROMPTS = [[9, 8, 7], [20, 21, 22, 23, 24, 25, 26, 27, 28], [5], [20, 21, 22, 40], [30, 31] * 8, [11, 12]]
ALLOWANCES = [12, 2, 9, 5, 1, 7]


def alone(model, prompt, allowance):
    """Without a cache."""
    ids = list(prompt)
    while len(ids) < len(prompt) + allowance:
        if (token := int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())) == STOP:
            break
        ids.append(token)
    return ids[len(prompt) :]


@pytest.fixture
def model(base):
    return load_own_class(base)


@pytest.mark.parametrize(
    ("family", "as_a_pack"),
    [
        *((name, packs) for name in ("Qwen3", "Gemma 3, text only") for packs in (False, True)),
        *((name, False) for name in ("GPT-2", "LFM2", "Qwen2.5-VL", "DeepSeek-V3, Kimi K2")),
    ],
)
def test_rows_that_join_at_any_step_are_answered_as_if_alone(tmp_path, family, as_a_pack):
    model = load_own_class(save_family(tmp_path / "model", family))
    drafts = [Draft(prompt, Sampling(max_new_tokens=n)) for prompt, n in zip(PROMPTS, ALLOWANCES, strict=True)]
    batch, sizes = Batch(model, drafts[:1], [STOP]), []
    for joining in (drafts[1:3], drafts[3:5], drafts[5:]):
        batch.advance(lambda: True)
        newcomers = Batch(
            model, joining, [STOP], prefill(model, [one.prompt for one in joining]) if as_a_pack else None
        )
        batch.join(newcomers) if batch.drafts else (batch := newcomers)
        sizes.append(len(batch.drafts))
    while batch.drafts:
        batch.advance()
    assert [draft.ids for draft in drafts] == list(map(alone, [model] * 6, PROMPTS, ALLOWANCES))
    assert sizes[0] == 3


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 0.8), (2.0, 0.5), (1.0, 1e-9)])
def test_tokens_are_drawn_with_the_probabilities_that_transformers_gives_them(temperature, top_p):
    logits = torch.tensor([1.0, -1.0, 2.0, 0.0, 1.5, -torch.inf])
    expected = TopPLogitsWarper(top_p)(None, logits[None] / temperature)[0].softmax(0)
    sampling = Sampling(max_new_tokens=1, temperature=temperature, top_p=top_p, seed=1)
    drafts = [Draft([], sampling, ids=[0] * step) for step in range(3000)]
    drawn = Counter(sample(logits.expand(3000, -1), drafts).tolist())
    assert set(drawn) == set(expected.nonzero().flatten().tolist())
    assert [drawn[token] / 3000 for token in range(6)] == pytest.approx(expected.tolist(), abs=0.03)


def as_numbers(ids):
    return "".join(f"{token} " for token in ids)


def text_of(pieces):
    return "".join(piece.text for piece in pieces)


def test_many_threads_share_the_scheduler_and_a_seed_gives_one_answer_in_any_company(model):
    scheduler = Scheduler(model, [STOP], as_numbers, [5, 6, 7, 8])
    greedy = [Sampling(max_new_tokens=n) for n in ALLOWANCES]
    seeded = [Sampling(max_new_tokens=8, temperature=1, seed=seed) for seed in (1, 1, 2)]
    by_itself = text_of(scheduler.stream(PROMPTS[0], seeded[0]))
    with ThreadPoolExecutor(9) as pool:
        asked = zip([*PROMPTS, *PROMPTS[:1] * 3], greedy + seeded, strict=True)
        found = list(pool.map(lambda one: text_of(scheduler.stream(*one)), asked))
    assert found[:6] == [as_numbers(alone(model, *one)) for one in zip(PROMPTS, ALLOWANCES, strict=True)]
    assert found[6] == found[7] == by_itself != found[8]


def test_an_answer_that_nobody_reads_is_not_finished_and_an_error_reaches_only_its_batch(model):
    scheduler, passes = Scheduler(model, [STOP], as_numbers, [5, 6, 7, 8]), []
    model.register_forward_hook(lambda _, __, output: passes.append(len(output.logits)))
    abandoned = scheduler.stream(PROMPTS[0], Sampling(max_new_tokens=4000))
    next(abandoned), abandoned.close()
    assert text_of(scheduler.stream(PROMPTS[2], Sampling(max_new_tokens=9))) == as_numbers(alone(model, PROMPTS[2], 9))
    assert (len(passes) < 1000, passes[-10]) == (True, 1)
    with pytest.raises(IndexError):
        list(scheduler.stream([10**6], Sampling(max_new_tokens=1)))
    assert text_of(scheduler.stream(PROMPTS[0], Sampling(max_new_tokens=1))) == as_numbers(alone(model, PROMPTS[0], 1))


def test_a_batch_that_runs_out_of_memory_goes_on_in_smaller_ones(model):
    expected = [as_numbers(alone(model, prompt, 30)) for prompt in PROMPTS]
    scheduler, refused = Scheduler(model, [STOP], as_numbers, [5, 6, 7, 8]), []

    def limit(_, __, output):
        if len(output.logits) > 2 or output.logits.shape[1] > 100 or 99 in refused:
            refused.append(len(output.logits))
            raise torch.OutOfMemoryError

    model.register_forward_hook(limit)
    with ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda prompt: text_of(scheduler.stream(prompt, Sampling(max_new_tokens=30))), PROMPTS)
        assert (list(found), bool(refused)) == (expected, True)
    refused.append(99)
    with pytest.raises(OutOfMemoryError, match="--max-tokens"):
        list(scheduler.stream([5], Sampling(max_new_tokens=1)))


def test_pooled_work_gives_each_caller_its_own_answers_and_errors():
    inverse = Pooled(lambda numbers: [1 / number for number in numbers])
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(inverse, [[n, 2 * n] for n in range(1, 50)])) == [[1 / n, 0.5 / n] for n in range(1, 50)]
    with pytest.raises(ZeroDivisionError):
        inverse([0])


@pytest.mark.parametrize(
    ("tokenizer", "letters"), [(byte_tokenizer, "ab é€😀\n"), (sentencepiece_tokenizer, "ab the\n")]
)
def test_streamed_pieces_are_the_whole_text_up_to_its_first_stop_string(tokenizer, letters):
    tokenizer, dice = tokenizer(), random.Random(0)
    for _ in range(200):
        ids = tokenizer.encode("".join(dice.choices(letters, k=30)), add_special_tokens=False)
        stop, whole, detokenizer = (
            "".join(dice.choices(letters, k=2)),
            tokenizer.decode(ids),
            Detokenizer(tokenizer.decode),
        )
        texts = [*map(detokenizer.add, ids), detokenizer.rest()]
        pieces = list(until_a_stop((Piece(text, 1) for text in texts), [stop, "never"]))
        assert ("".join(texts), text_of(pieces)) == (whole, whole.partition(stop)[0])
        assert pieces[-1].has_ended == (stop in whole)


def test_one_callers_bad_item_fails_no_other_in_its_batch():
    batches, is_free = [], threading.Event()
    numbers = Pooled(lambda texts: batches.append(sorted(texts)) or list(map(int, texts)))
    MODEL_THREAD.submit(is_free.wait, 60)
    with ThreadPoolExecutor(3) as callers:
        first, bad, last = (callers.submit(numbers, texts) for texts in (["1", "2"], ["x"], ["3"]))
        wait_until(lambda: len(numbers._waiting) == 3)
        is_free.set()
    assert batches[0] == ["1", "2", "3", "x"]
    assert (first.result(), last.result()) == ([1, 2], [3])
    with pytest.raises(ValueError, match="'x'"):
        bad.result()
