import json
from pathlib import Path

import fsspec
import pytest

from regraft import InputError
from regraft.config.schema.training import DataConfig
from regraft.data.readers import rows_of
from regraft.data.sources import DataFiles, find_files
from regraft.errors import TransientError

from servers import free_port, serve, serve_folder, serve_hub
from tiny import write_jsonl


def contents(sources, side="train"):
    return [next(rows_of(file)).fields["name"] for file in find_files(sources, side)]


def lay_out(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name}) if ".json" in name else f"name\n{name}\n")
    return folder


def test_folders_and_globs_give_data_files_only_in_a_stable_order(tmp_path, caplog):
    folder = lay_out(tmp_path / "d[1]", "b.csv", "a.csv", "sub/c.jsonl", "README.md", "LICENSE", ".hidden.csv", "x.png")
    assert contents(str(folder)) == ["a.csv", "b.csv", "sub/c.jsonl"]
    assert contents(str(tmp_path / "d*/*.csv")) == ["a.csv", "b.csv"]
    assert [record.message.partition(": ")[2] for record in caplog.records] == [
        f"files of unknown format are skipped (1, first: {folder}/x.png)."
    ]


def test_a_folder_gives_each_file_once_and_does_not_take_in_the_evaluation_file(tmp_path, caplog):
    folder = lay_out(tmp_path / "d", "a.csv", "b.csv", "test.csv")
    sources = [str(folder), {"path": str(folder / "b.csv"), "weight": 3}]
    train = DataFiles(DataConfig(train=sources, eval=str(folder / "test.csv"))).train
    assert ([(file.path.name, file.weight) for file in train], caplog.text) == ([("a.csv", 1), ("b.csv", 3)], "")
    assert len(DataFiles(DataConfig(train=sources)).train) == 3
    assert "test.csv looks like test data" in caplog.text


def test_an_fsspec_url_is_read_afresh():
    store = fsspec.filesystem("memory")
    for text in ("one", "two"):
        store.pipe("/bucket/a.csv", f"name\n{text}".encode())
        assert contents("memory://bucket") == [text]


def test_a_download_is_repeated_only_when_its_etag_changes():
    served, downloads = {"ETag": "1"}, []

    def respond(_, request):
        downloads.append(request.command)
        return 200, served, b"name\n" + served["ETag"].encode()

    with serve(respond) as url:
        assert contents(f"{url}/a.csv?sig=1") + contents(f"{url}/a.csv?sig=1") == ["1", "1"]
        assert downloads.count("GET") == 1
        served["ETag"] = "2"
        assert contents(f"{url}/a.csv?sig=1") == ["2"]


def test_a_missing_url_is_the_users_mistake_and_a_dead_server_is_not(tmp_path):
    with serve_folder(tmp_path) as url, pytest.raises(InputError, match=r"a.csv\?sig=\*\*\* does not exist"):
        contents(f"{url}/a.csv?sig=secret")
    with pytest.raises(TransientError, match="cannot be fetched"):
        contents(f"http://127.0.0.1:{free_port()}/a.csv")


def test_a_hub_data_set_gives_only_the_split_that_is_asked_for(tmp_path, use_hub):
    names = "one/train-0.jsonl", "one/train-1.jsonl", "one/test-0.jsonl", "two/train-0.jsonl", "README.md"
    with serve_hub("org/set", lay_out(tmp_path / "set", *names)) as url:
        use_hub(url)
        assert contents("hf://datasets/org/set/one") == ["one/train-0.jsonl", "one/train-1.jsonl"]
        assert contents("hf://datasets/org/set/one", "eval") == ["one/test-0.jsonl"]
        assert contents("hf://datasets/org/set/*/train-0.jsonl") == ["one/train-0.jsonl", "two/train-0.jsonl"]
        with pytest.raises(InputError, match=r"several subsets.*hf://datasets/org/set/two"):
            contents("hf://datasets/org/set")
        with pytest.raises(InputError, match="has no split"):
            contents("hf://datasets/org/set/two", "eval")
        with pytest.raises(InputError, match="does not exist"):
            contents("hf://datasets/org/other")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.csv", "data.train: missing.csv does not exist"),
        ("*.parquet", "holds no data files"),
        ("rows.yaml", r"format of .*rows.yaml is unknown"),
        ("http://me:pass/word@127.0.0.1/a.csv", r"http://\*\*\*@127.0.0.1/a.csv is not a valid URL"),
        ("nosuch://a.csv", "cannot be opened"),
    ],
)
def test_a_bad_source_is_named(source, message):
    write_jsonl(Path("rows.yaml"), [{}])
    with pytest.raises(InputError, match=message):
        find_files(source, "train")
