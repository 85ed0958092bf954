"""The manual and the shipped configs agree with the product."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from importlib import resources

import jsonschema
import pytest
from transformers import AutoTokenizer

from regraft import load_config
from regraft.cli.main import parse_arguments
from regraft.config import keys
from regraft.config.yaml_text import guess_types, parse_yaml
from regraft.data.store import TokenStore
from regraft.runs.run import ensure_merged
from regraft.runs.validation import validate

from places import ROOT
from reference import state_of, trained_spans
from tiny import byte_tokenizer, chat, save_base, write_jsonl

PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "deployments" / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GENERATOR = runpy.run_path(str(ROOT / "docs" / "write_reference.py"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def schema_errors(text):
    validator = jsonschema.Draft202012Validator(GENERATOR["json_schema"]())
    return [error.message for error in validator.iter_errors(guess_types(parse_yaml(text, "text")))]


def test_the_reference_and_the_json_schema_are_current():
    """If not, run `make reference`."""
    assert [path.name for path, text in GENERATOR["files"]().items() if path.read_text() != text] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_every_shipped_config_loads_and_fits_the_json_schema(path, monkeypatch):
    for variable in ("BANKING77", "CHATS", "E2E", "EASY_VQA", "HANDBOOK", "PANDALM", "REVIEWS", "SCIFACT", "VQA_RAD"):
        monkeypatch.setenv(variable, "/data")
    assert (load_config(path).name, schema_errors(path.read_text())) == (path.stem, [])


@pytest.mark.parametrize(
    ("text", "is_right"),
    [
        ("train: {lr: '${RATE:-1e-4}', precision: bfloat16, deepspeed: zero.json}", True),
        ("{lora.rank: 8, lora: {targets: 'q_proj,v_proj', layers: 3}, evaluate: {sets: {a: a.csv}}}", True),
        ("train: {learning_rate: 1e-4}", False),
        ("train: {lr: fast}", False),
        ("lora: {rank: 0}", False),
        ("gate: {guards: [{floor: 1}]}", False),
    ],
)
def test_the_json_schema_takes_what_a_config_may_hold(text, is_right):
    assert (schema_errors(text) == []) == is_right


@pytest.mark.parametrize(
    ("recipe", "family", "template", "end_of_turn_token"),
    [("llama_1b", "llama", "llama3_2", "<|eot_id|>"), ("qwen_8b", "qwen3", "qwen3", "<|im_end|>")],
)
def test_a_gpu_recipe_trains_a_tiny_twin_with_the_real_chat_template(
    train, monkeypatch, tmp_path, recipe, family, template, end_of_turn_token
):
    tokenizer = byte_tokenizer(resources.files("trl").joinpath(f"chat_templates/{template}.jinja").read_text())
    tokenizer.add_special_tokens({"eos_token": end_of_turn_token, "bos_token": "<|endoftext|>"})
    base = save_base(tmp_path / "twin", family, tokenizer)
    rows = [chat(f"is {n} even?", "no", "really?", "yes") for n in range(20)]
    monkeypatch.setenv("CHATS", str(write_jsonl(tmp_path / "chats.jsonl", rows)))
    run = train(validate(load_config(ROOT / "configs" / f"{recipe}.yaml", {"model.base": base})))
    ensure_merged(run)
    store, tokenizer = TokenStore(run.data.folder), AutoTokenizer.from_pretrained(run.folder.merged)
    trained = {span for at in range(len(store)) for span in trained_spans(tokenizer, store[at])}
    assert (trained, state_of(run).takes_packs) == ({f"no{end_of_turn_token}", f"yes{end_of_turn_token}"}, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_has_real_commands_keys_and_links(page):
    for line in (line for block in blocks(page, "sh") for line in block.splitlines()):
        if command := re.match(r"(\w+=\S+ )*regraft (.*?)( > .*| &)?$", line):
            overrides = getattr(parse_arguments(shlex.split(command[2], comments=True)), "overrides", {})
            assert [key for key in overrides if not keys.is_known(keys.from_dotted(key))] == []
    assert [error for block in blocks(page, "yaml") if parse_yaml(block, "") for error in schema_errors(block)] == []
    sections = "|".join(key[0] for key in GENERATOR["SECTIONS"] if len(key) == 1)
    named = re.findall(rf"`((?:{sections})\.[a-z_]+)[`:]", page.read_text())
    in_results = {
        "data.overlapping_rows",
        "gate.outcome",
        "gate.reason",
        "gate.rows_needed",
        "gate.held",
        "data.changes",
    }
    assert [key for key in set(named) - in_results if not keys.is_known(keys.from_dotted(key))] == []
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_site_builds_without_a_broken_link_and_can_be_searched(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path / "site"], cwd=ROOT, check=True)
    index = json.loads((tmp_path / "site" / "search" / "search_index.json").read_text())["docs"]
    assert "docs/evaluation.html#slices" in [entry["location"] for entry in index if "worst_of" in entry["text"]]
    for page in (tmp_path / "site").glob("[!4]*/**/*.html"):
        assert [
            one
            for one in re.findall(r'<(?:img|script)[^>]* src="([^"]*)', page.read_text())
            if not (page.parent / one).exists()
        ] == []
