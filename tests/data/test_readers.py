import csv
import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from regraft import InputError
from regraft.data.readers import format_suffix, read_rows

from tiny import write_jsonl

ROWS = [
    {"text": 'a "quoted", two-line\ncell', "label": "NA"},
    {"text": "{text} and\ttab", "label": "null"},
    {"text": "naïve 日本語", "label": "007"},
    {"text": " spaces ", "label": "1.10"},
]


def read(path):
    return list(read_rows(Path(path), format_suffix(str(path)), str(path)))


def write_table(path, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, ["text", "label"], **dialect)
        writer.writeheader()
        writer.writerows(ROWS)


WRITERS = {
    "a.csv": write_table,
    "marked.CSV": lambda path: write_table(path, encoding="utf-8-sig"),
    "a.tsv": lambda path: write_table(path, delimiter="\t"),
    "a.json": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "a.jsonl": lambda path: write_jsonl(path, ROWS),
    "lines.json": lambda path: write_jsonl(path, ROWS),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
    "a.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_cells_as_typed_and_the_same_ids(name):
    WRITERS[name](Path(name))
    assert [row.fields for row in read(name)] == ROWS
    assert [row.id for row in read(name)] == [row.id for row in read(write_jsonl(Path("plain.jsonl"), ROWS))]


def test_a_tsv_without_quoting_keeps_its_quotation_marks():
    Path("a.tsv").write_text('text\tlabel\n"Hi" she said\ta\n"unclosed\tb\n')
    assert [row.fields["text"] for row in read("a.tsv")] == ['"Hi" she said', '"unclosed']


def test_a_field_may_be_null_early_and_text_later():
    rows = [{"note": None}] * 20_000 + [{"note": "text"}, {"note": 3}]
    assert [row.fields for row in read(write_jsonl(Path("a.jsonl"), rows))] == rows


def test_a_large_json_array_is_read_whole_with_each_rows_line():
    rows = [{"text": "x" * (n % 300), "list": [n, {"deep": None}]} for n in range(3000)]
    text = json.dumps(rows, indent=1)
    Path("a.json").write_text(text)
    starts = [number for number, line in enumerate(text.splitlines(), 1) if line == " {"]
    assert [(row.fields, row.origin) for row in read("a.json")] == [
        (row, f"a.json line {line}") for row, line in zip(rows, starts, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'a,b\n"one\ntwo",2\n3,4,5\n', r"a.csv line 4: 3 cells, but the header on line 1 has 2"),
        ("a.csv", b'a,b\n1,2\n"open,3\n4,5\n', r"a.csv line 3: .*Close each quoted cell"),
        ("a.tsv", b'a\tb\n"hi\t1\nand\t2\nbye"\t3\n', r"1 rows if its quotation marks enclose cells, and 3 if"),
        ("a.csv", b"a,a\n1,2\n", r"line 1: the column 'a' appears twice"),
        ("a.csv", "a,b\n1,2\n".encode("utf-16")[:-1], r"a.csv is not text in one encoding"),
        ("a.csv", b"a;b|c\n1;2|3\n", r"with ';' between its cells, and also with '\|'. Make its first line sep=;"),
        ("a.csv", b"a;b\n1;2\n3;4;5\n", r"line 3: 3 cells.*separate cells with ';'"),
        ("a.csv", b"a,b\n0,1,2\n1,3,4\n", r"line 2: 3 cells, but the header on line 1 has 2"),
        ("a.xlsx", b"a,b\n1,2\n", r"a.xlsx is not a whole .xlsx file"),
        ("a.jsonl", b'{"a": 1}\n\n{"a": 2\n{"a": 3}\n', r"a.jsonl line 3: not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n{"a": "cut', r"a.jsonl line 2: not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n"text"\n', r"a.jsonl line 2: a row must be a JSON object"),
        ("a.jsonl", b'{"a": "\\ud83d"}\n', r"a.jsonl line 1: .*surrogate"),
        ("a.json", b'[{"a": 1},\n{"a": 2}', r"a.json line 2: not valid JSON: Unterminated list"),
        ("a.parquet", b"not parquet", r"a.parquet is not a whole .parquet file"),
        ("a.csv.gz", gzip.compress(b"a,b\n1,2\n", mtime=0)[:-9], r"a.csv.gz is not a whole .csv.gz file"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(name)


def test_plain_text_is_cut_into_passages_that_lose_nothing_and_survive_additions():
    text = "".join(f"Paragraph {n} says something.\nAnd goes on.\n\n" for n in range(3000))
    Path("a.txt").write_text(text)
    before = read("a.txt")
    Path("a.txt").write_text("A new beginning.\n" * 50 + text + "More.\n")
    assert len(before) > 15
    assert "".join(row.fields["text"] for row in before) == text
    assert {row.id for row in before[4:-1]} < {row.id for row in read("a.txt")}
