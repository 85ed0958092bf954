"""A model of images in a night, in the report, in other tools' folders, behind the server, and when rows are erased."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import peft
import pytest
import torch
import yaml
from PIL import Image

from regraft.cli.main import main
from regraft.data.store import TokenStore
from regraft.errors import InputError
from regraft.evaluation.results import read_outcomes
from regraft.images.files import as_viewed, key_of
from regraft.images.marks import mark_of
from regraft.images.parts import inline_bytes
from regraft.inference.loading import LoadedModel
from regraft.lora.lookup import LoadOptions
from regraft.registry.lookup import locate
from regraft.runs.run import ensure_merged
from regraft.serving.responding import Call, Hosting
from regraft.system.folders import home
from regraft.tracking.records import stored_runs
from regraft.tracking.traces import Traces

from pictures import (
    TEMPLATES,
    data_url,
    drawn,
    image_model,
    own_answer,
    own_inputs,
    own_model,
    processor_of,
    question_rows,
    saved,
    summed_loss,
)
from served import said, serving
from servers import serve, serve_folder
from tiny import write_jsonl
from traced import trace


def asking(question, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [{"type": "text", "text": question}, *parts]}]


@pytest.fixture
def image_config(config_file, tmp_path_factory):
    """The model learns to say yes about all images."""
    rows = [row | {"answer": "yes"} for row in question_rows(14, 2)]
    write_jsonl(Path("train.jsonl"), rows[:16])
    write_jsonl(Path("eval.jsonl"), rows[16:])
    config = yaml.safe_load(config_file.read_text())
    config["model"]["base"] = str(image_model(tmp_path_factory))
    config["data"] |= {key.removeprefix("data__"): value for key, value in TEMPLATES.items()}
    config["train"] |= {"max_steps": 25, "lr": 0.03}
    config_file.write_text(yaml.safe_dump(config))
    return rows


def test_a_night_promotes_shows_thumbnails_skips_and_erases(retrain, image_config, regraft):
    result = retrain()
    assert (result["gate"]["promoted"], result["metrics"]["candidate"]["vqa_accuracy"]) == (True, 1)
    report = Path(result["run_dir"], "report.html")
    shown = re.findall(r'<img class="thumbnail" src="([^"]+)"', report.read_text())
    assert len(shown) == 12
    assert as_viewed(inline_bytes(shown[0])).size == (16, 12)
    assert "img-src data:" in report.read_text()
    assert "User: [image] is item 0 even?" in report.read_text()
    shutil.move("pictures", "moved")
    for name in ("train.jsonl", "eval.jsonl"):
        Path(name).write_text(Path(name).read_text().replace("pictures", "moved"))
    assert retrain()["skipped"]

    question = image_config[-1]["question"]
    theirs, others = (trace({"messages": asking(question, data_url(drawn(n)))}) for n in (13, 12))
    gone = [row | {"image": row["image"].replace("pictures", "moved")} for row in (image_config[0], image_config[-1])]
    assert regraft("erase", "tiny", write_jsonl(Path("gone.jsonl"), gone), "--yes")["versions"] == [1]
    assert (Traces("tiny").find(theirs), bool(Traces("tiny").find(others))) == (None, True)
    outcomes = read_outcomes(Path(result["run_dir"], "eval", "candidate.jsonl"))
    assert [bool(one.is_erased) for one in outcomes] == [False] * 11 + [True]
    assert report.read_text().count("<img") == 10  # both rows that show that image
    assert not (home("cache") / "images").exists()
    counts = regraft("check", "config.yaml")["data"]
    assert (counts["train_rows"], counts["eval_rows"]) == (15, 11)


def test_without_log_text_no_image_leaves_the_machine(retrain, image_config):
    retrain({"evaluate.log_text": False})
    files = [
        run.artifacts.read(name)
        for run in stored_runs("tiny")
        for name in run.artifacts.files()
        if name.endswith(".html")
    ]
    assert files
    assert not any(b"data:image" in content for content in files)


@pytest.mark.parametrize("has_templates", [True, False])
def test_feedback_on_an_answer_about_an_image_becomes_a_row(plan_images, has_templates):
    rows, settings = question_rows(2, 1), TEMPLATES if has_templates else {}
    trace(
        {"messages": [{"role": "user", "content": asking("why?", data_url(drawn(7)))[0]["content"][::-1]}]},
        correction="so",
    )
    expected = plan_images([*rows, {"image": saved(7), "question": "why?", "answer": "so"}], **settings)
    sources = [str(write_jsonl(Path("own.jsonl").absolute(), rows)), {"traces": "tiny"}]
    run = plan_images(rows, data__train=sources, **settings)
    assert sorted(TokenStore(run.data.folder).contents()) == sorted(TokenStore(expected.data.folder).contents())


@pytest.mark.parametrize("has_processor", [True, False])
def test_evaluate_takes_an_m4_folder_with_its_adapter(regraft, tmp_path_factory, tmp_path, has_processor):
    base, step = image_model(tmp_path_factory), tmp_path / "m4" / "opt_step-10"
    torch.manual_seed(1)
    model = peft.get_peft_model(own_model(base), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(step / "unwrapped_adapter")
    own_model(base).save_pretrained(step / "unwrapped_model")
    (processor := processor_of(base)).image_processor.do_image_splitting = False
    processor.image_processor.size = {"longest_edge": 16}
    (processor if has_processor else processor.tokenizer).save_pretrained(step / "tokenizer")
    if not has_processor:
        processor.image_processor.resample = 1
    (step / "finished-saving").touch()
    rows = question_rows(2)
    found = regraft("evaluate", step.parent, f"--data.eval={write_jsonl(tmp_path / 'test.jsonl', rows)}")
    outcomes = read_outcomes(Path(found["eval_dir"], "candidate.jsonl"))
    expected = [summed_loss(model.eval(), own_inputs(processor, row, row["answer"])).item() for row in rows]
    assert [one.loss_sum for one in outcomes] == pytest.approx(expected, abs=1e-3)
    assert "vqa_accuracy" in found["metrics"]["candidate"]
    assert regraft("merge", step, "--out", tmp_path / "merged")["merge"]["with_an_image"]


@pytest.mark.parametrize("prompt", ["Q: {question}", "See <image> and say: {question}!"])
def test_an_export_has_a_template_that_puts_images_where_training_did(plan_images, train, regraft, tmp_path, prompt):
    (row,) = rows = question_rows(1, 1)
    ensure_merged(run := train(plan_images(rows, train__max_steps=1, **TEMPLATES | {"data__prompt": prompt})))
    regraft("export", run.folder.merged, "--out", tmp_path / "exported")
    inputs, example = own_inputs(processor_of(tmp_path / "exported"), row), TokenStore(run.data.folder)[0]
    assert inputs["input_ids"][0].tolist() == [
        max(one, 2 * (one < 0)) for one in example.input_ids[: -example.label_count]
    ]


def test_the_server_takes_data_urls_and_fetches_only_from_listed_hosts(plan_images, train, tmp_path):
    rows = [*question_rows(3, 1), {"image": None, "question": "is item 0 even?", "answer": "red"}]
    ensure_merged(run := train(plan_images(rows, "qwen2_5_vl", **TEMPLATES)))
    model, processor = own_model(run.folder.merged), processor_of(run.folder.merged)
    expected = [own_answer(model, processor, row, 6) for row in rows]
    assert len(set(expected)) > 2
    shutil.rmtree(home("cache"))
    asked_for = []

    def redirect(path, _):
        asked_for.append(path)
        return 302, {"Location": f"{unlisted}/0.png"}, b""

    with serve_folder(tmp_path / "pictures") as listed, serve(redirect) as unlisted, serve(redirect) as moving:
        hosts = [f"--image-host={url.removeprefix('http://')}" for url in (listed, moving)]
        with serving(run.folder.merged, *hosts) as server:

            def ask(*urls, question="is item 0 even?"):
                return said(
                    server.client.chat.completions.create(model="any", messages=asking(question, *urls), max_tokens=6)
                )

            requests = [[data_url(drawn(0))], [f"{listed}/1.png"], [data_url(drawn(2))], []]
            with ThreadPoolExecutor(8) as clients:
                assert list(clients.map(lambda urls: ask(*urls), 2 * requests)) == 2 * expected
            for urls, problem in [
                ([f"{unlisted}/0.png"], "fetches no images from that host"),
                ([f"{moving}/moved.png"], "fetches no images from that host"),
                ([str(tmp_path / "pictures" / "0.png")], "must be a data URL"),
                ([f"file://{tmp_path}/pictures/0.png"], "must be a data URL"),
                ([f"{listed}/lost.png"], "status 404"),
                (["data:image/png;base64,AAAA"], "Image 1 is in none of the formats"),
                ([data_url(drawn(0))] * 33, "may have 32 images"),
                ([""], "has no image"),
            ]:
                with pytest.raises(openai.BadRequestError, match=problem):
                    ask(*urls)
            with pytest.raises(openai.BadRequestError, match="spells regraft's own mark"):
                ask(question="<image:0123456789ab>")
            large = Image.effect_noise((1400, 1400), 90)
            assert len(data_url(large)) > 2**20
            assert isinstance(ask(data_url(large)), str)
    assert asked_for == ["/moved.png"]
    assert not any(home("cache").glob("image*/*"))


def test_a_model_of_text_refuses_an_image(regraft, base, encoder):
    assert "cannot be given" in regraft("predict", base, "why?", "--image", saved(1), status=2)
    assert "takes no images" in regraft("predict", encoder, "why?", "--image", saved(1), status=2)
    assert "'lost.png' does not exist" in regraft("predict", base, "why?", "--image", "lost.png", status=2)


def test_exports_that_would_lose_what_was_learnt_of_images_are_refused(plan_images, train, regraft, tmp_path):
    run = train(plan_images(question_rows(1), lora__vision="projector", train__max_steps=1))
    export = "export", run.folder.adapter, "--out", tmp_path / "out"
    assert "which vLLM would leave out" in regraft(*export, "--adapter", status=2)
    assert "writes no image encoder" in regraft(*export, "--format=gguf", status=2)
    regraft("export", train(plan_images(question_rows(1), train__max_steps=1)).folder.adapter, *export[2:], "--adapter")


def test_a_champion_that_takes_no_images_is_found_before_training(plan_images, base):
    run = plan_images(question_rows(9), data__eval_fraction=0.3)
    with pytest.raises(InputError, match=r"The rows have images, which .* cannot be given"):
        run.objective.formats_for(locate(str(base), LoadOptions()), run.eval_sets[0])


def test_gc_lists_many_images_in_one_line(plan_images, capsys):
    plan_images(question_rows(25, 1))
    assert main(["gc"]) == 0
    assert "images(25entries)" in "".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("prompt", [None, "Describe it." + " Take care." * 60])
def test_erase_reaches_mlflow_the_report_and_the_shots(retrain, image_config, regraft, config_file, prompt):
    config = yaml.safe_load(config_file.read_text())
    config["data"] |= {"prompt": prompt, "system": "Be brief. " * 30} | (
        {} if prompt else {"images": None, "completion": None}
    )
    config_file.write_text(yaml.safe_dump(config | {"evaluate": {"shots": 1}}))
    result = retrain({"train.max_steps": 12})
    first, *_ = read_outcomes(Path(result["run_dir"], "eval", "candidate.jsonl"))
    marks = re.findall("<image:[0-9a-f]+>", first.prompt)
    gone = [row for row in image_config if mark_of(key_of(Path(row["image"]).read_bytes())) in marks]

    def holders():
        files = {name: run.artifacts.read(name) for run in stored_runs("tiny") for name in run.artifacts.files()}
        files |= {path: path.read_bytes() for path in Path(result["run_dir"]).glob("eval/*.jsonl")}
        return [name for name, content in files.items() if any(mark[7:-1].encode() in content for mark in marks)]

    assert len(holders()) >= 4
    if prompt:
        blind = write_jsonl(Path("blind.jsonl"), [{"question": "is item 0 even?"}])
        assert "has no column 'image'" in regraft("erase", "tiny", blind, status=2)
    regraft("erase", "tiny", write_jsonl(Path("gone.jsonl"), gone), "--yes")
    assert holders() == []
    assert read_outcomes(Path(result["run_dir"], "eval", "candidate.jsonl"))[-1].reference


def test_an_incremental_night_takes_a_changed_image_for_a_new_row(retrain, image_config):
    settings = {"retrain.incremental": True, "retrain.max_changed": 0.5}
    assert retrain(settings)["gate"]["promoted"]
    drawn(77).save(image_config[0]["image"])
    result = retrain(settings)
    changes = result["data"]["changes"]
    assert (result["train"]["kind"], changes["added"], changes["removed"]) == ("incremental", 2, 2)


def test_an_answer_comes_without_the_space_that_the_template_puts_before_it(retrain, image_config, regraft):
    merged, image = retrain()["merged_dir"], image_config[0]["image"]
    assert own_answer(own_model(merged), processor_of(Path(merged)), image_config[0], 4) == " yes"
    assert regraft("predict", merged, "is item 0 even?", "--image", image)["predictions"][0]["prediction"] == "yes"
    call = Call(route="chat/completions", messages=asking("is item 0 even?", data_url(Image.open(image))))
    loaded = LoadedModel(locate(merged, LoadOptions()))
    *pieces, last = list(loaded.eval_model.objective.responder(loaded, Hosting(512, None)).respond(call))[1:]
    assert "".join(piece["text"] for piece in pieces) == last["answers"][0]["text"] == "yes"
