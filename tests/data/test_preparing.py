"""From a config to prepared data, and the name of the run."""

import hashlib
import json
import random
import shutil
from collections import Counter
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from regraft import InputError
from regraft.data import rows as raw_rows
from regraft.data.store import TokenStore, read_eval_rows
from regraft.data.tokenize import Encoder
from regraft.training.schedule import BatchOrder

from reference import trained_spans
from tiny import chat, parity_rows, save_base, write_jsonl


def held_out(run):
    return [row.fields for row in read_eval_rows(run.data.folder / "eval.jsonl")]


def batches(run, steps):
    store = TokenStore(run.data.folder)
    order = BatchOrder(store, run.plan.seed, run.plan.batch_size)
    return [[tuple(store[at].input_ids) for at in order.positions(step)] for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("row", "settings", "task"),
    [
        ({"prompt": "Q", "completion": "A"}, {}, "completion"),
        ({"prompt": "Q", "completion": "A"}, {"data__system": "Be brief"}, "chat"),
        ({"instruction": "Q", "input": None, "output": "A"}, {}, "chat"),
        ({"instruction": "Q", "output": "A"}, {"task": "completion"}, "completion"),
        (chat("Q", "A"), {}, "chat"),
        ({"text": "Once upon a time", "id": 1}, {}, "text"),
        ({"q": "Q", "a": "A"}, {"data__prompt": "{q}", "data__completion": "{a}"}, "completion"),
        ({"q": "Q", "a": "A"}, {"data__text": "{q} {a}"}, "text"),
    ],
)
def test_the_task_is_inferred(plan, row, settings, task):
    assert plan([row], **settings).data.summary.prompt_format.task == task


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"text": "Q", "label": "A"}], {}, r"line 1: its columns \('text', 'label'\) are no known layout"),
        ([{"text": "Q"}], {"data__prompt": "{txt}", "data__completion": "a"}, r"column 'txt'.*Did you mean 'text'"),
        ([*parity_rows(3), {"prompt": "Q"}], {}, r"rows.jsonl line 4: "),
        ([*parity_rows(3), chat("Q", "A")], {}, r"line 4: this row is a conversation"),
        ([], {}, r"rows.jsonl has no rows"),
        (parity_rows(9), {"data__group_by": "user"}, r"data.group_by needs the column 'user'"),
        (parity_rows(3), {"task": "completion", "data__system": "S"}, r"data.system has no effect"),
        ([{"text": "Q"}], {"evaluate__metrics": "exact_match"}, r"exact_match needs prompts"),
        ([chat("Q", "A")], {"data__chat_template": "{% if"}, r"chat template fails"),
        ([chat("Q", "A")], {"data__chat_template": "missing.jinja"}, r"data.chat_template: .*missing.jinja"),
        (parity_rows(3), {"lora__targets": "q_proj,v_prj"}, r"no layer 'v_prj'. Did you mean 'v_proj'"),
        (parity_rows(3), {"lora__targets": "lm_head", "model__new_tokens": "<a>"}, r"rules out LoRA on it"),
    ],
)
def test_bad_input_is_found_without_weights(plan, rows, settings, message):
    with pytest.raises(InputError, match=message):
        plan(rows, **settings)


def test_a_row_without_room_for_a_label_is_dropped_and_counted_and_none_left_is_an_error(plan):
    long_prompt, long_answer = {"prompt": "7" * 40, "completion": "a"}, {"prompt": "Q", "completion": "7" * 40}
    summary = plan([{"prompt": "Q", "completion": "a"}, long_prompt, long_answer], data__max_length=16).data.summary
    assert (summary.counts.train_rows, summary.counts.dropped_rows, summary.counts.truncated_rows) == (2, 1, 1)
    assert any("1 row dropped" in warning and "line 2" in warning for warning in summary.warnings)
    with pytest.raises(InputError, match=r"no rows are left.*data.max_length"):
        plan([long_prompt], data__max_length=16)


def test_max_length_never_exceeds_the_bases_positions(plan, tmp_path):
    run = plan([{"text": "7" * 100}], model__base=save_base(tmp_path / "short", "gpt2", n_positions=32))
    assert TokenStore(run.data.folder).index["length"].max() == 32


def test_each_tool_renders_only_its_own_parameters_after_parquet(plan, base):
    tools = [
        {"type": "function", "function": {"name": name, "parameters": {"properties": {name: {"type": "string"}}}}}
        for name in ("city", "song")
    ]
    table = pyarrow.Table.from_pylist([chat("Q", "A", tools=tools)])
    pyarrow.parquet.write_table(table, "rows.parquet")
    assert "null" in json.dumps(table.to_pylist())
    for run in (plan(data__train="rows.parquet", data__eval=None), plan(table.to_pylist())):
        text = AutoTokenizer.from_pretrained(base).decode(TokenStore(run.data.folder)[0].input_ids)
        assert [json.loads(line) for line in text.partition("<|im_end|>")[0].splitlines()[2:]] == tools


def test_a_prompt_on_both_sides_is_counted_and_reported(plan):
    write_jsonl(Path("eval.jsonl"), [*parity_rows(2, start=100), parity_rows(1)[0] | {"completion": "other"}])
    run = plan()
    assert (run.data.summary.counts.overlapping_rows, run.data.summary.counts.train_rows) == (1, 22)
    assert any("also trained on" in warning and "eval.jsonl line 3" in warning for warning in run.data.summary.warnings)


@pytest.mark.parametrize("write", [str, lambda day: f"{day}T23:00:00-02:00", lambda day: day.toordinal() * 86400])
def test_the_newest_rows_are_held_out_with_their_groups(plan, write):
    days = [date(2025, 12, 1) + timedelta(days=n) for n in range(50)]
    rows = [
        row | {"day": write(day), "user": n} for n, (row, day) in enumerate(zip(parity_rows(50), days, strict=True))
    ]
    rows[3]["user"] = 49
    random.Random(0).shuffle(rows)
    assert sorted(row["day"] for row in held_out(plan(rows, data__split_by_date="day"))) == list(map(write, days[45:]))
    by_user = held_out(plan(rows, data__split_by_date="day", data__group_by="user"))
    assert sorted(row["user"] for row in by_user) == [46, 47, 48, 49, 49]


@pytest.mark.parametrize("day", ["03/04/2026", "", "yesterday"])
def test_a_date_that_could_be_misread_is_refused(plan, day):
    with pytest.raises(InputError, match=r"rows.jsonl line 1: data.split_by_date cannot read .* year first"):
        plan([row | {"day": day} for row in parity_rows(9)], data__split_by_date="day")


def test_chats_that_begin_alike_stay_on_one_side(plan):
    rows = [chat(f"Q{n % 50}", "A", f"More {n}", "B") for n in range(200)]
    assert set(Counter(row["messages"][0]["content"] for row in held_out(plan(rows))).values()) == {4}


def test_a_prompt_is_recognised_in_another_layout_and_in_an_earlier_turn(plan):
    write_jsonl(Path("alpaca.jsonl"), [{"instruction": question, "output": "A"} for question in ("One", "Other")])
    assert plan([chat("One", "A", "Two", "B")], data__eval="alpaca.jsonl").data.summary.counts.overlapping_rows == 1


def test_the_split_stays_put_when_data_grows_or_a_template_or_the_seed_changes(plan):
    rows = parity_rows(300)
    first = held_out(plan(rows))
    later = held_out(
        plan(parity_rows(200, 300) + rows, seed=5, data__prompt="Q: {prompt}", data__completion="{completion}")
    )
    assert 15 <= len(first) <= 45
    assert [row for row in later if row in rows] == first


@pytest.mark.parametrize(("column", "settings"), [("prompt", {}), ("user", {"data__group_by": "user"})])
def test_rows_with_one_prompt_or_group_stay_on_one_side(plan, column, settings):
    rows = [{"prompt": f"Q{n}", "completion": f"A{n}"} | {column: f"G{n % 50}"} for n in range(200)]
    assert set(Counter(row[column] for row in held_out(plan(rows, **settings))).values()) == {4}


@pytest.mark.parametrize("start", range(0, 60, 10))
def test_a_small_data_set_has_rows_on_both_sides(plan, start):
    for fraction in (0.01, 0.99):
        assert 0 < len(held_out(plan(parity_rows(5, start), data__eval_fraction=fraction))) < 5


def test_an_epoch_trains_each_row_once_whatever_the_files_order(plan):
    rows = parity_rows(22)
    forward, backward = (batches(plan(some, data__eval_fraction=0), 10) for some in (rows, rows[::-1]))
    assert forward == backward
    assert list(map(len, forward)) == [5, 5, 5, 5, 2] * 2
    assert len({row for batch in forward[:5] for row in batch}) == 22
    assert forward[:5] != forward[5:]
    assert forward != batches(plan(rows, data__eval_fraction=0, seed=1), 10)


def test_a_sources_weight_is_how_often_an_epoch_trains_its_rows(plan):
    sources = [
        {"path": write_jsonl(Path(f"{n}.jsonl"), parity_rows(10, 10 * n)), "weight": weight}
        for n, weight in enumerate([0.5, 1, 2.5])
    ]
    run = plan(data__train=sources, train__max_steps=None, train__epochs=1)
    times = Counter(row for batch in batches(run, run.plan.steps) for row in batch)
    assert Counter(times.values()) == {1: 15, 2: 5, 3: 5}


def test_a_run_is_named_by_what_its_weights_depend_on(plan, tmp_path):
    name = plan().name
    reordered = write_jsonl(tmp_path / "other.jsonl", parity_rows(22)[::-1])
    same = [
        {"train__ranks": 2, "train__zero": 1, "train__micro_batch_tokens": 9, "train__fast_path": False},
        {"train__save_every": 1, "train__epochs": 9, "merge__dtype": "bf16", "evaluate__limit": 1},
        {"data__eval": reordered, "data__train": reordered, "data__max_length": 999},
    ]
    different = [
        {"seed": 1},
        {"train__lr": 0.02},
        {"train__batch_size": 4},
        {"lora__dropout": 0.1},
        {"data__max_length": 12},
        {"model__new_tokens": "<new>"},
        {"model__base": save_base(tmp_path / "wider", intermediate_size=48)},
        {"data__train": {"path": reordered, "weight": 2}},
    ]
    assert {plan(**settings).name for settings in same} == {name}
    assert plan(lora__targets="q_proj,v_proj").name == plan(lora__targets="v_proj,q_proj").name
    assert len({name, *(plan(**settings).name for settings in different)}) == len(different) + 1


def test_prepared_data_is_reused_until_it_is_edited_or_damaged(plan):
    first = plan()
    tokens = first.data.folder / "tokens.bin"
    content, inode = tokens.read_bytes(), tokens.stat().st_ino
    assert (plan().data.folder / "tokens.bin").stat().st_ino == inode
    tokens.write_bytes(bytes(len(content)))
    assert (plan().data.folder / "tokens.bin").read_bytes() == content
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace("yes", "yep", 1))
    assert plan().name != first.name


def test_a_text_file_is_trained_as_one_document(plan, base):
    text = "".join(f"Paragraph {n} says something.\n\n" for n in range(500))
    Path("book.txt").write_text(text)
    store = TokenStore(plan(data__train="book.txt", data__eval=None, data__eval_fraction=0).data.folder)
    tokenizer = AutoTokenizer.from_pretrained(base)
    trained = "".join(span for at in range(len(store)) for span in trained_spans(tokenizer, store[at]))
    assert trained == text[1:] + tokenizer.eos_token


@pytest.mark.parametrize(
    ("name", "rows", "settings"),
    [
        ("alpaca/identity.json", 91, {}),
        ("sharegpt/dummy_conversation.json", 500, {}),
        ("sharegpt/glaive_toolcall_en_demo.json", 300, {}),
        ("openai_chat/drone_training.jsonl", 103, {}),
        ("openai_chat/toy_chat_fine_tuning.jsonl", 5, {}),
        ("banking77/test.csv", 3080, {"data__prompt": "{text}\n", "data__completion": "{category}"}),
        ("gsm8k/test.jsonl", 1319, {"data__prompt": "{question}\n", "data__completion": "{answer}"}),
    ],
)
def test_real_files_are_read_whole(plan, shared_data, tmp_path, name, rows, settings):
    roomy = save_base(tmp_path / "roomy", max_position_embeddings=50_000)
    run = plan(data__train=shared_data / name, data__eval=None, data__max_length=50_000, model__base=roomy, **settings)
    counts = run.data.summary.counts
    assert (counts.train_rows + counts.eval_rows, counts.dropped_rows, counts.truncated_rows) == (rows, 0, 0)


def prepared_files(run):
    return {path.name: path.read_bytes() for path in run.data.folder.iterdir() if path.name != "manifest.json"}


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1, "b": 2}}}]}
KINDS_OF_ROWS = {
    "pairs": lambda n: {
        "prompt": f"is\xa0{n} <|im_end|>" * (n % 3) + "even?" * (1 + n % 20),
        "completion": "no" * (n % 5),
    },
    "chats": lambda n: {
        "messages": [{"role": "user", "content": f"{n}"}, CALL if n % 2 else chat("", "b")["messages"][1]]
    },
    "documents": lambda n: {"text": f"the quick brown fox {n} " * (n % 30)},
}


@pytest.mark.parametrize("row", KINDS_OF_ROWS.values(), ids=KINDS_OF_ROWS)
def test_only_new_rows_are_tokenised_and_the_data_is_the_same(plan, monkeypatch, row):
    monkeypatch.setattr("regraft.data.token_cache._ROWS_AT_ONCE", 7)
    encoded, own, rows = [], Encoder.encode_read, [row(n) for n in range(40)]
    monkeypatch.setattr(Encoder, "encode_read", lambda self, read: encoded.append(read.row.fields) or own(self, read))
    plan(rows[:-4], data__max_length=90)
    encoded.clear()
    reusing = prepared_files(plan(rows[:1:-1], data__max_length=90))
    assert encoded == [one for one in rows[:1:-1] if one not in rows[:-4]] != []
    shutil.rmtree("home/cache")
    monkeypatch.setattr("regraft.data.codec._encodes_as_its_backend", lambda tokenizer: False)
    assert prepared_files(plan(rows[:1:-1], data__max_length=90)) == reusing


def test_a_row_whose_nested_keys_changed_their_order_is_tokenised_again(plan):
    rows = [[{"prompt": "a", "completion": "b", "c": cell}] for cell in ({"x": 1, "y": 2}, {"y": 2, "x": 1})]
    one, other = (plan(own, data__prompt="{c}", data__completion="{completion}").data.summary for own in rows)
    assert (one.counts.digest == other.counts.digest, one.tokens_digest == other.tokens_digest) == (True, False)


def test_the_quick_ways_to_hash_a_row_give_the_hashes_of_the_slow_ones():
    draw, alphabet = random.Random(0), "aZ_09 \t\x1c.,-/()'\"\\:+%é"
    texts = ["".join(draw.choices(alphabet[: draw.choice([-1, 99])], k=draw.randrange(7))) for _ in range(5000)]
    for text, other in pairwise(texts):
        assert raw_rows.normalised(text) == (raw_rows._PUNCTUATION.sub(r"\1", text.casefold()) or text.strip())
        for value in ([text, other], {text: other, other: text}, {text: [other]}, [text, 1], text, [], {}):
            expected = hashlib.sha256(json.dumps(value, sort_keys=True, ensure_ascii=False).encode())
            assert raw_rows.short_hash(value) == int.from_bytes(expected.digest()[:8])
