"""What users write stays text, and stays in its place."""

import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from regraft import InputError
from regraft.models.base import Pin
from regraft.redaction import code, plain
from regraft.registry.transfer import Lineage, _model_card

from tiny import chat

MARKUP = ["a` <img src=x> `b", "a | b", "a\n\n# b", "[a](http://b) ![c](d) **e** &amp; \\"]
WAYS_OUT = ["../outside", "/tmp/outside", "..", "a/../../outside", "a\\b", "a\n", ".hidden"]


@pytest.mark.parametrize(
    "reach",
    ["messages.__class__.__mro__[1].__name__", "cycler.__init__.__globals__.os.getcwd()", "messages.append(1)"],
)
def test_a_chat_template_cannot_reach_python(plan, reach):
    template = f"{{{{ {reach} }}}}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}"
    with pytest.raises(InputError, match=r"the chat template fails: .* is unsafe"):
        plan([chat("a", "b")], data__chat_template=template)


def test_a_config_builds_no_python_object(regraft, config_file):
    Path("more.yaml").write_text("name: !!python/object/apply:os.mkdir [made]")
    assert "name cannot be" in regraft("check", config_file, "more.yaml", status=2)
    assert not Path("made").exists()


@pytest.mark.parametrize("name", WAYS_OUT)
def test_no_name_leads_out_of_the_home(regraft, config_file, base, tmp_path, name):
    layers = [{"name": name}, {"evaluate": {"sets": {name: "eval.jsonl"}}}, {"evaluate": {"templates": {name: "{a}"}}}]
    for layer in layers:
        Path("more.yaml").write_text(json.dumps(layer))
        assert "Use letters, digits" in regraft("run", config_file, "more.yaml", status=2)
    for words in (["status", name], ["rollback", name], ["promote", base, f"--name={name}"]):
        assert "Use letters, digits" in regraft(*words, status=2)
    assert not list(tmp_path.rglob("outside*"))


def rendered(markdown):
    """The kinds of element, and each paragraph's or cell's text."""
    blocks = MarkdownIt("commonmark").enable("table").parse(markdown)
    inline = [block.children for block in blocks if block.children]
    kinds = {token.type for tokens in inline for token in tokens}
    return kinds, ["".join(token.content for token in tokens) for tokens in inline]


@pytest.mark.parametrize("text", MARKUP)
def test_markdown_shows_a_users_text_as_it_is(text, tmp_path):
    shown = " ".join(text.split())
    for escape in (plain, code):
        kinds, texts = rendered(f"| a | b |\n|---|---|\n| {escape(text)} | c |")
        assert (kinds <= {"text", "code_inline"}, texts) == (True, ["a", "b", shown, "c"])
    pin = Pin(source=text, revision="0", on_hub=False)
    kinds, texts = rendered(
        _model_card(tmp_path, Lineage(name="a", base=pin, origin=None, config=None, taken_from=text))
    )
    assert kinds <= {"text", "code_inline", "softbreak"}
    assert {shown, f"Promoted by hand from {shown}, without a comparison."} <= set(texts)
