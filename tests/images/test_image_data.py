"""Rows with images: their layouts, their identity, their files and their size."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import yaml
from PIL import Image

from regraft.data.formats import Layout
from regraft.data.store import TokenStore, read_eval_rows
from regraft.errors import InputError
from regraft.images import files
from regraft.images.files import ImageError, as_viewed, size_of
from regraft.images.marks import IMAGES, count_image_tokens, images_of
from regraft.models.metadata import PromptFormat
from regraft.runs.run import ensure_merged
from regraft.runs.validation import RunInputs

from pictures import TEMPLATES, as_bytes, data_url, drawn, image_model, processor_of, question_rows, saved
from servers import serve_folder
from tiny import write_jsonl

ASKED, ANSWER = "which one?", "red"


def tokens_of(run):
    store = TokenStore(run.data.folder)
    return [store[at] for at in range(len(store))]


def exchange(*parts):
    asked = {"role": "user", "content": [*parts, {"type": "text", "text": ASKED}]}
    return [asked, {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]}]


def layouts(paths):
    urls, tags = [data_url(Image.open(path)) for path in paths], "<image>" * len(paths)
    encoded = [url.partition(",")[2] for url in urls]
    anthropics = [{"type": "image", "source": {"type": "base64", "data": one}} for one in encoded]
    geminis = [{"inlineData": {"mimeType": "image/png", "data": one}} for one in encoded]
    return {
        "TRL": {"messages": exchange(*[{"type": "image"}] * len(paths)), "images": paths},
        "TRL, without parts": {"prompt": ASKED, "completion": ANSWER, "images": paths},
        "transformers": {"messages": exchange(*({"type": "image", "url": path} for path in paths))},
        "LLaMA-Factory": {
            "conversations": [{"from": "human", "value": tags + ASKED}, {"from": "gpt", "value": ANSWER}],
            "images": paths,
        },
        "Alpaca": {"instruction": tags + ASKED, "output": ANSWER, "images": paths},
        "OpenAI": {
            "messages": exchange(*({"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls))
        },
        "OpenAI, in a table": {
            "messages": json.dumps(exchange(*({"type": "input_image", "image_url": url} for url in urls)))
        },
        "Anthropic": {"messages": exchange(*anthropics)},
        "Gemini": {
            "contents": [{"parts": [*geminis, {"text": ASKED}]}, {"role": "model", "parts": [{"text": ANSWER}]}]
        },
        "VQA": {
            "Images": str(paths),
            "Question": ASKED,
            "Answers": [{"answer": one} for one in ("blue", "red", "red")],
        },
        "The Cauldron": {"images": paths, "texts": [{"user": ASKED, "assistant": ANSWER, "source": "a set"}]},
        "base64": {"image": encoded, "question": ASKED, "answer": ANSWER},
    }


@pytest.mark.parametrize("count", [1, 2])
def test_every_layout_gives_the_tokens_of_the_templates(plan_images, count):
    paths = [saved(number) for number in range(count)]
    expected = tokens_of(plan_images([{"image": paths, "question": ASKED, "answer": ANSWER}], **TEMPLATES))
    assert count_image_tokens(expected[0].input_ids) == 4 * count
    for name, row in layouts(paths).items():
        run = plan_images([row])
        assert tokens_of(run) == expected, name
        assert [one for one in run.data.summary.warnings if "held out" not in one] == [], name


def test_the_hubs_parquet_and_urls_give_the_rows_of_the_files(plan_images, tmp_path):
    rows = question_rows(3)
    expected = plan_images(rows)
    cells = [row | {"image": {"bytes": Path(row["image"]).read_bytes(), "path": "elsewhere.png"}} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(cells), tmp_path / "rows.parquet")
    assert plan_images(rows, data__train=tmp_path / "rows.parquet").id == expected.id
    with serve_folder(tmp_path) as url:
        assert plan_images([row | {"image": f"{url}/{row['image']}"} for row in rows]).id == expected.id
        write_jsonl(tmp_path / "far.jsonl", rows)
        assert plan_images(rows, data__train=f"{url}/far.jsonl").id == expected.id
        with pytest.raises(InputError, match=r"line 1: the image '.*/lost.png' does not exist"):
            plan_images([rows[0] | {"image": f"{url}/lost.png"}])


def test_a_template_says_where_the_images_go_and_a_row_may_have_none(
    plan_images, regraft, config_file, tmp_path_factory
):
    rows = [
        {"photo": one, "q": "<image> is text" if one is None else "why?", "a": "so"}
        for one in (None, saved(1), [saved(1), saved(2)])
    ]
    write_jsonl(Path("rows.jsonl"), rows)
    data = {"train": "rows.jsonl", "images": "photo", "prompt": "Q: {q} <image>A:", "completion": "{a}"}
    config_file.write_text(
        yaml.safe_dump({"model": {"base": str(image_model(tmp_path_factory, "llava"))}, "data": data})
    )
    shown = regraft("check", config_file)["examples"]
    assert [(one["image_tokens"], one["input_ids"].count(2)) for one in shown] == [(0, 0), (16, 16), (32, 32)]
    tokenizer = processor_of(image_model(tmp_path_factory)).tokenizer
    run = plan_images(rows, data__images="photo", data__prompt="Q: {q} <image>A:", data__completion="{a}")
    texts = [tokenizer.decode([one for one in example.input_ids if one >= 0]) for example in tokens_of(run)]
    assert "Q: <image> is text A:<end" in texts[0]
    assert "Q: why? <fake_token_around_image><global-img><fake_token_around_image>A:<end" in texts[1]


def test_check_shows_each_rows_image_tokens(config_file, tmp_path_factory, capsys):
    from regraft.cli.main import main

    write_jsonl(Path("rows.jsonl"), question_rows(1, 1))
    assert (
        main(["check", str(config_file), f"--model.base={image_model(tmp_path_factory)}", "--data.train=rows.jsonl"])
        == 0
    )
    assert "4 of them image tokens" in capsys.readouterr().out


def test_a_changed_image_is_new_data_and_a_moved_one_is_not(plan_images):
    def identity(rows):
        run = plan_images(rows, **TEMPLATES)
        request = RunInputs(run.config).request
        return run.id, request.key, request.read_rows

    first = identity(rows := question_rows(3))
    shutil.move("pictures", "moved")
    rows = [row | {"image": row["image"].replace("pictures/", "moved\\")} for row in rows]
    assert identity(rows) == first
    drawn(99).save("moved/1.png")
    assert all(now != before for now, before in zip(identity(rows), first, strict=True))


def test_one_question_about_two_images_is_two_rows(plan_images, tmp_path):
    held_out = write_jsonl(tmp_path / "test.jsonl", question_rows(2, start=2))
    for settings in ({}, TEMPLATES, TEMPLATES | {"data__prompt": "Describe it."}):
        run = plan_images(question_rows(3), data__eval=held_out, **settings)
        assert run.data.summary.counts.overlapping_rows == 3  # only those of the image that is in both
        assert any(one.startswith("3 rows of the evaluation data with an image") for one in run.data.summary.warnings)
        distinct = len(np.unique(RunInputs(run.config).snapshot.cells, axis=0))
        assert distinct == (3 if settings.get("data__prompt") == "Describe it." else 9)


def test_an_image_is_on_one_side_of_the_split_also_where_rows_link_it_to_others(plan_images):
    linking = [{"image": [saved(n), saved(n + 1)], "question": "same?", "answer": "no"} for n in range(60) if n % 3 < 2]
    run = plan_images(question_rows(60) + linking, data__eval_fraction=0.3)
    held = list(read_eval_rows(run.data.held_out.path))
    tested = {key for row in held for key in images_of(row.fields)}
    trained = {(-1 - token) >> 15 for one in tokens_of(run) for token in one.input_ids if token < 0}
    assert tested
    assert (len(tested | trained), tested & trained) == (60, set())
    assert len({row.group for row in held}) * 3 == len(tested)
    by_question = plan_images(question_rows(30, 8), data__eval_fraction=0.3, data__group_by="question")
    assert len({key for row in read_eval_rows(by_question.data.held_out.path) for key in images_of(row.fields)}) == 30


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_an_image_is_turned_as_its_exif_says(kind):
    upright, exif = drawn(1, (64, 48)), Image.Exif()
    exif[0x0112] = 6
    content = (
        as_bytes(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=100)
        if kind != "TIFF"
        else as_bytes(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)
    )
    assert size_of(content) == as_viewed(content).size == (64, 48)
    assert np.abs(np.asarray(as_viewed(content), int) - np.asarray(upright)).mean() < 8


def _palette():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([9, 9, 9, 0, 0, 0])
    return as_bytes(image, transparency=1)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (as_bytes(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (as_bytes(Image.new("RGBA", (2, 2), (255, 0, 0, 128))), (255, 127, 127)),
        (as_bytes(Image.new("LA", (2, 2), (0, 0))), (255, 255, 255)),
        (_palette(), (255, 255, 255)),
        (as_bytes(Image.new("L", (2, 2), 70)), (70, 70, 70)),
        (as_bytes(Image.new("1", (2, 2), 1)), (255, 255, 255)),
        (as_bytes(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (as_bytes(Image.new("CMYK", (2, 2), (0, 0, 0, 128)), "TIFF"), (127, 127, 127)),
        (as_bytes(Image.fromarray(np.full((2, 2), 257 * 100, np.uint16))), (100, 100, 100)),
        (as_bytes(Image.fromarray(np.full((2, 2), 257 * 100, ">u2")), "TIFF"), (100, 100, 100)),
        (as_bytes(Image.fromarray(np.full((2, 2), 0.2, np.float32)), "TIFF"), (51, 51, 51)),
    ],
    ids=range(11),
)
def test_any_colour_mode_reads_as_a_viewer_shows_it(content, colour):
    image = as_viewed(content)
    assert image.mode == "RGB"
    assert image.getpixel((0, 0)) == pytest.approx(colour, abs=1)


def _png_of(width, height):
    """Its header alone is true."""
    content, header = as_bytes(drawn(0)), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize("side", [8001, 100_000])
def test_too_many_pixels_are_refused_before_any_is_decoded(monkeypatch, side):
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(ImageError, match="more than 64,000,000 pixels"):
        files.keep(_png_of(side, side))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "does not exist"),
        (b"", "is in none of the formats"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "is in none of the formats"),
        (as_bytes(drawn(1, (200, 200)), "JPEG")[:900], "is broken"),
        (_png_of(9000, 9000), "has more than 64,000,000 pixels"),
    ],
    ids=range(5),
)
def test_a_bad_image_is_named_with_its_row_before_training(plan_images, content, problem):
    if content is not None:
        Path("bad.png").write_bytes(content)
    rows = question_rows(2)
    with pytest.raises(InputError, match=f"rows.jsonl line 7: the image 'bad.png' {problem}"):
        plan_images([*rows, rows[0] | {"image": "bad.png"}])


def test_what_cannot_work_is_refused_with_its_remedy(plan, plan_images, base):
    rows, (one, two) = question_rows(1), (saved(1), saved(2))
    answered = [{"role": "user", "content": "Draw"}, {"role": "assistant", "content": [{"type": "image", "url": one}]}]
    for given, settings, message in [
        (rows, {"model__base": base}, "cannot give any to .*SmolVLM-256M-Instruct"),
        (rows, TEMPLATES | {"data__images": "imgae"}, "has its images in 'image', and not in 'imgae'"),
        (
            [{"photo": one, "question": "a", "answer": "b"}],
            TEMPLATES | {"data__images": "foto"},
            "needs the column 'foto'.*'photo'",
        ),
        ([rows[0] | {"image": ""}], TEMPLATES, "no row has an image in the column 'image'"),
        (rows, TEMPLATES | {"data__prompt": "{image} {question}"}, "Write <image> where they go"),
        (rows, TEMPLATES | {"task": "classification"}, "a classifier takes no images"),
        ([{"prompt": "a", "completion": "b"}], {"data__image_size": 32}, "no row has an image"),
        (
            [{"prompt": "a", "completion": "b"}],
            {"lora__vision": "encoder"},
            "lora.vision needs training rows with images",
        ),
        ([rows[0] | {"image": [one, two], "question": "<image>" * 3}], {}, "places for 3 images, but 2"),
        ([rows[0], {"messages": exchange({"type": "image"})}], {}, "line 2: it has places for 1 images, but 0"),
        ([{"messages": answered}], {}, "an answer with an image"),
        ([rows[0] | {"image": 7}], TEMPLATES, "is no path, URL or bytes"),
        ([rows[0] | {"image": "data:image/png;base64,A"}], {}, "the image in it is not valid base64"),
        ([rows[0] | {"videos": ["a.mp4"]}], {}, "takes no video or audio"),
        (
            rows,
            {"data__chat_template": "{% for m in messages %}{{ m.content[-1].text }}<end_of_utterance>{% endfor %}"},
            "has no place of its own",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            plan_images(given, **settings)


def test_json_that_only_looks_like_an_image_part_stays_text(plan):
    found = [{"type": "image", "url": "https://example.com/cat.png"}]
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "show", "arguments": {"items": found}}]}
    asked, answer = exchange()
    run = plan([{"messages": [asked, call, {"role": "tool", "content": found}, answer], "attachments": found}])
    assert run.data.summary.prompt_format.vision is None


def test_templates_without_data_images_still_read_the_text_alone(plan):
    rows = [row | {"image": "missing.png"} for row in question_rows(1)]
    assert plan(rows, data__prompt="{question}", data__completion="{answer}").data.summary.prompt_format.vision is None


@pytest.mark.parametrize(
    ("model_type", "sides", "image_size", "tokens"),
    [
        ("idefics3", [8, 16], None, [4, 4]),
        ("idefics3", [8, 32, 48], None, [4, 20, 40]),
        ("idefics3", [32, 200], None, [68, 68]),
        ("idefics3", [200], 32, [20]),
        ("idefics3", [8, 200], 16, [4, 4]),
        ("qwen2_5_vl", [16, 200], None, [4, 36]),
        ("qwen2_5_vl", [16, 200], 24, [4, 9]),
        ("idefics2", [8, 200], None, [3, 3]),
    ],
    ids=str,
)
def test_the_size_is_saved_in_the_merged_folders_processor(plan_images, train, model_type, sides, image_size, tokens):
    rows = [{"image": saved(side, (side, side)), "question": "why?", "answer": "so"} for side in sides]
    run = plan_images(rows, model_type, data__image_size=image_size, data__max_length=128, train__max_steps=1)
    assert [count_image_tokens(one.input_ids) for one in tokens_of(run)] == tokens
    ensure_merged(train(run))
    processor = processor_of(run.folder.merged)
    plain = (processor(text=processor.image_token, images=[Image.open(row["image"])]).input_ids[0] for row in rows)
    assert [ids.count(2) for ids in plain] == tokens


def test_beside_small_images_a_large_one_is_shrunk_to_the_limit(plan_images):
    rows = [{"image": saved(side, (side, side)), "question": "why?", "answer": "so"} for side in (8, 200)]
    run = plan_images(rows, data__image_size=32)
    assert [count_image_tokens(one.input_ids) for one in tokens_of(run)] == [4, 20]
    assert any("shrink" in warning and "32" in warning for warning in run.data.summary.warnings)


def test_an_images_tokens_count_only_towards_the_models_own_length(plan_images):
    row = {"image": saved(1, (48, 48)), "question": "why?", "answer": "so"}
    (example,) = tokens_of(plan_images([row], "qwen2_5_vl"))
    text = len(example) - 36
    assert tokens_of(plan_images([row], "qwen2_5_vl", data__max_length=text)) == [example]
    with pytest.raises(InputError, match="no rows are left"):
        plan_images([row], "qwen2_5_vl", data__max_length=text - 1)


@pytest.mark.parametrize(
    ("row", "flags", "data", "metric"),
    [
        ({"image": "P", "question": "why?", "answer": "so"}, [], {}, "vqa_accuracy"),
        ({"image": "P", "chosen": "yes", "rejected": "no", "prompt": "why?"}, [], {}, "preference_accuracy"),
        (
            {"id": 3, "image_path": "P", "caption": "A drawing with twelve blocks of colour in it"},
            [],
            {"images": "image_path", "prompt": "Describe the image.", "completion": "{caption}"},
            "loss",
        ),
        (
            {"image": "P", "label": "cat"},
            [],
            {"images": "image", "prompt": "Describe the image.", "completion": "{label}"},
            "vqa_accuracy",
        ),
        (
            {"image": "P", "query": "what is the total?", "label": ["14"]},
            [],
            {"images": "image", "prompt": "{query}", "completion": "{label.0}"},
            "vqa_accuracy",
        ),
        (
            {"scan": "P", "ask": "why is it?", "said": "so"},
            ["--input=scan,ask", "--target=said"],
            {"images": "scan", "prompt": "{ask}", "completion": "{said}"},
            "vqa_accuracy",
        ),
    ],
)
def test_init_writes_a_config_that_reads_the_images(regraft, tmp_path_factory, row, flags, data, metric):
    def varied(cell, n):
        return saved(n) if cell == "P" else [varied(cell[0], n)] if isinstance(cell, list) else f"{cell}{'s' * (n % 3)}"

    write_jsonl(Path("rows.jsonl"), [{name: varied(cell, n) for name, cell in row.items()} for n in range(9)])
    written = yaml.safe_load(regraft("init", "rows.jsonl", *flags)["text"])
    assert (written["data"], written["gate"]["metric"]) == ({"train": "rows.jsonl"} | data, metric)
    assert written["model"]["base"] == "HuggingFaceTB/SmolVLM-256M-Instruct"
    shown = regraft("check", "rows.yaml", f"--model.base={image_model(tmp_path_factory)}")["examples"]
    assert shown[0]["image_tokens"] == 4


def test_no_file_is_read_blind_in_silence(plan_images, tmp_path, caplog):
    rows = question_rows(9)
    renamed = write_jsonl(tmp_path / "renamed.jsonl", [{"photo": row.pop("image")} | row for row in question_rows(2)])
    usual = write_jsonl(tmp_path / "usual.jsonl", rows)
    plan_images(rows, data__train=[str(usual), str(renamed)], **TEMPLATES)
    assert "renamed.jsonl has no column 'image', so its rows have no images" in caplog.text
    with pytest.raises(InputError, match="has its images in 'image', and not in 'photo'"):
        plan_images(
            rows, data__train=renamed, evaluate__sets={"more": str(usual)}, **TEMPLATES | {"data__images": "photo"}
        )
    own = {"path": str(usual), "prompt": "Q: {question}", "completion": "{answer}"}
    scored = plan_images(rows, evaluate__sets={"more": own}).data.sets["more"]
    assert all(images_of(row.fields) for row in read_eval_rows(scored.path))


def test_in_an_answer_the_word_for_an_image_is_text(plan_images, tmp_path_factory):
    tokenizer, answer = processor_of(image_model(tmp_path_factory)).tokenizer, "a page with <image> in it"
    asked, answered = exchange()
    for row in ({"question": ASKED, "answer": answer}, {"messages": [asked, answered | {"content": answer}]}):
        (example,) = tokens_of(plan_images([row | {"image": saved(1)}]))
        trained = example.input_ids[-example.label_count :]
        assert (tokenizer.decode(trained), 2 in trained) == (f" {answer}<end_of_utterance>", False)


@pytest.mark.parametrize(
    ("column", "cell", "trained", "references"),
    [
        ("answers", ["b", "a", "a"], "a", ["b", "a", "a"]),
        ("box", [10, 20], "[10, 20]", []),
        ("names.0", None, "x", ["x", "y"]),
        ("reply_v2.0", "flat", "flat", []),
    ],
)
def test_a_list_is_several_answers_or_one_in_json_alike_in_training_and_scoring(column, cell, trained, references):
    layout = Layout(PromptFormat(task="completion", prompt="why?", completion=f"{{{column}}}"))
    fields = {IMAGES: "<image:0123456789ab>", "names": ["x", "y"]} | ({column: cell} if cell else {})
    assert (layout.read(fields).completion, layout.references(fields)) == (trained, references)
