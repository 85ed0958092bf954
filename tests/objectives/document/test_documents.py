"""From files to passages, questions and a model."""

import random
import re
import shutil
from pathlib import Path

import pytest
from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from pypdf import PdfWriter

from regraft import InputError, load_config
from regraft.data.rows import MODEL_LABELLED
from regraft.inference.chat_server import Reply
from regraft.objectives.distillation.store import StudentStore
from regraft.objectives.document.facts import facts_in
from regraft.objectives.document.passages import cut
from regraft.objectives.document.questions import is_answered, question_in
from regraft.runs.current_rows import CurrentFiles
from regraft.system.folders import home

from teachers import fields_of, flags, inputs_of, serve_teacher
from tiny import write_jsonl
from traced import trace

LEAVE = ["Employees get 31 days of holiday, and they ask for it in the", "Café Portal before the first of March."]
ROOMS = [f"Room{letter} is at Floor{number}." for number, letter in enumerate("ABCDEFGH")]


def write(name, content, encoding="utf-8"):
    (path := Path("docs", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding, newline="")
    return path


def write_pdf(name, *pages):
    with rc_context({"pdf.fonttype": 42}), PdfPages(write(name, "")) as pdf:
        for lines in pages:
            figure = Figure()
            for number, line in enumerate(lines):
                figure.text(0.05, 0.9 - 0.05 * number, line)
            pdf.savefig(figure)


def passages(source="docs", **more):
    config = load_config([], {"task": "document", "model.base": "unused", "data.train": source} | more)
    return [(row["title"], row["passage"]) for row in fields_of(CurrentFiles(config).train)]


def reply(asked):
    """As a writer it asks about a sentence's other word, and as a teacher it looks that up."""
    if found := re.search(r"Text: (.*)\nAnswer: (.*)", asked):
        others = [word for word in re.findall(r"\w{4,}", found[1]) if word != found[2]]
        return f"What goes with {others[0]}?"
    passage, word = re.fullmatch(r"(.*)\n\nQuestion: What goes with (\w+)\?.*", asked, re.S).groups()
    return next(iter(re.findall(rf"{word} is at (\w+)", passage)), "unknown")


@pytest.fixture
def handbook():
    write("rooms.md", "# Rooms\n\n" + "\n\n".join(ROOMS[:5]))
    write("annex.html", "".join(f"<p>{one}</p>" for one in ROOMS[5:]))
    return {"task": "document", "data.train": "docs", "data.eval": None, "data.eval_fraction": 0}


def answers(inputs):
    return {row["question"].split()[-1][:-1]: row["answer"] for row in fields_of(inputs.rows.train)}


@pytest.mark.parametrize(
    "save",
    [
        lambda: write("Leave_policy.TXT", "\r\n".join(LEAVE), "utf-16"),
        lambda: write("Leave-policy.txt", "\n\n" + "\n".join(LEAVE), "cp1252"),
        lambda: write(
            "README.md", f"---\nlayout: page\n---\n# Leave *policy*\n{LEAVE[0]}\n[Café](x) {LEAVE[1][5:]}<!-- x -->"
        ),
        lambda: write("a.md", f"--- \rlayout: page\r---  \r# Leave policy\r{LEAVE[0]}\r{LEAVE[1]}"),
        lambda: write(
            "a/b.htm",
            "<meta charset=latin-1><title>Leave policy</title><style>p {}</style><nav>Home</nav>"
            f"<p>{LEAVE[0]}\n<b>Café</b>&nbsp;{LEAVE[1][5:]}<script>go()</script>",
            "latin-1",
        ),
        lambda: write_pdf("Leave policy.pdf", LEAVE[:1], LEAVE[1:]),
    ],
)
def test_every_format_gives_the_same_passage(save):
    save()
    assert passages() == [("Leave policy", " ".join(LEAVE))]


def test_a_passage_has_its_heading_and_a_tables_cell_its_column():
    write(
        "a.md",
        "# Acme\nHello.\n## Hours\n| Office | Opens |\n|--|--|\n| Oslo | 9 am |\n| Rome | 8 am |\n\n- one\n- two",
    )
    hours = "Office: Oslo; Opens: 9 am\nOffice: Rome; Opens: 8 am\n\none\ntwo"
    assert passages() == [("Acme", "Hello."), ("Acme: Hours", hours)]


def test_a_file_without_text_is_named_and_a_broken_one_stops_the_run(caplog):
    write_pdf("scan.pdf", [])
    with pytest.raises(InputError, match=r"No text is found in .*scan.pdf. If it is a scan, run OCR"):
        passages()
    write_pdf("half.pdf", LEAVE, [])
    write("notes.docx", "")
    write(".hidden/a.md", "Never read.")
    assert len(passages()) == 1
    assert re.search(
        r"notes.docx.*half.pdf has pages without text.*: 2.*No text is found in \S*scan.pdf", caplog.text, re.S
    )
    (locked := PdfWriter(clone_from="docs/half.pdf")).encrypt("password")
    for spoil in (lambda: locked.write("docs/bad.pdf"), lambda: write("bad.pdf", "%PDF-1.4 and no more")):
        spoil()
        with pytest.raises(InputError, match=r"bad.pdf cannot be read as a PDF"):
            passages()


@pytest.mark.parametrize("seed", range(10))
def test_cutting_loses_no_word_and_an_edit_changes_only_passages_near_it(seed):
    draw = random.Random(seed)
    ends = [draw.choice([" ", " ", "\n\n"]) for _ in range(400)]
    sentences = [
        " ".join(f"word{draw.randrange(999)}" for _ in range(draw.randint(4, 30))).capitalize() + "." + end
        for end in ends
    ]
    before = list(cut("".join(sentences), 600))
    assert (" ".join(before).split(), max(map(len, before)) <= 600) == ("".join(sentences).split(), True)
    sentences.insert(draw.randrange(400), "Here is something quite new. ")
    assert 1 <= len(set(cut("".join(sentences), 600)) - set(before)) <= 4


def test_text_without_any_break_is_cut_too():
    assert "".join(pieces := list(cut("x" * 5000, 100))) == "x" * 5000
    assert max(map(len, pieces)) <= 100


def test_facts_are_the_names_numbers_and_terms_of_each_sentence():
    facts = facts_in("Dr. Okafor was paid $1,200.50 by the EU in 1999. However, it is slowly improving at a high rate.")
    assert [fact.phrase for fact in facts][1:4] == ["paid $1,200.50", "EU", "1999"]
    assert {fact.sentence[:3] for fact in facts} == {"Dr.", "How"}


@pytest.mark.parametrize(
    ("said", "question"),
    [
        (Reply('<think>Why?</think> Question: "Who pays?"'), "Who pays?"),
        (Reply("Who pays?", cut_short=True), None),
        (Reply("Acme pays."), None),
        (Reply("Who pays, according to the text?"), None),
        (Reply("Who pays in Karsk?"), None),
        (Reply("Who set the sentence of Brandt?"), "Who set the sentence of Brandt?"),
    ],
)
def test_only_a_question_that_stands_by_itself_is_kept(said, question):
    assert question_in(said, "Brandt got a short sentence.") == question


@pytest.mark.parametrize(
    ("answer", "short", "sentences"),
    [
        ("31 days", True, True),
        ("days of holiday", True, True),
        ("3 days", False, False),
        ("Unknown.", False, False),
        ("holiday", False, False),
        ("Employees get a holiday of exactly 31 days.", False, True),
    ],
)
def test_an_answer_has_to_come_from_the_passage(answer, short, sentences):
    asked = " ".join(LEAVE) + " The rest is unknown.", "How much holiday do employees get?", answer
    assert (is_answered(*asked, "short"), is_answered(*asked, "sentences")) == (short, sentences)


def test_only_a_changed_passage_is_asked_about_again_and_its_old_fact_is_gone(handbook, config_file, regraft):
    with serve_teacher(reply) as (server, requests):
        calls = regraft("check", config_file, *flags(handbook | server))["calls"]
        assert ([(one["role"], one["new"], one["is_upper_bound"]) for one in calls], requests) == (
            [("writer", 32, False), ("teacher", 32, True)],
            [],
        )
        first = inputs_of(config_file, handbook | server)
        assert answers(first) == {f"Room{letter}": f"Floor{number}" for number, letter in enumerate("ABCDEFGH")}
        assert "16 repeated another, 8 were not answered from the passage" in first.completed.warnings[0]
        assert len(requests) == 32 + 16
        requests.clear()
        write("annex.html", Path("docs/annex.html").read_text().replace("Floor6", "Floor9"))
        assert answers(inputs_of(config_file, handbook | server)) == answers(first) | {"RoomG": "Floor9"}
    asked = [request["messages"][-1]["content"] for request in requests]
    assert (len(asked), all("Floor9" in one and "RoomA" not in one for one in asked)) == (4 + 6, True)


def test_the_users_own_questions_and_corrections_win_over_written_ones(handbook, config_file):
    write_jsonl(Path("faq.jsonl"), [{"Question": "what goes with RoomA", "Answer": "the roof"}])
    write("test.csv", "question;answer\nWhat goes with RoomB?;Floor1\n")
    trace({"messages": [{"role": "user", "content": "What goes with RoomC?"}]}, "Floor2", correction="the cellar")
    sources = {"data.train": ["docs", "faq.jsonl", {"traces": "tiny"}], "data.eval": "docs/test.csv"}
    with serve_teacher(reply) as (server, _):
        rows = fields_of(inputs_of(config_file, handbook | server | sources).rows.train)
    assert [row["answer"] for row in rows if MODEL_LABELLED not in row] == ["the roof", "the cellar"]
    assert sorted(row["answer"] for row in rows if MODEL_LABELLED in row) == [f"Floor{n}" for n in range(3, 8)]


def test_a_teacher_here_is_distilled_with_the_passage_that_the_student_lacks(
    handbook, config_file, base, train, monkeypatch
):
    from transformers import AutoTokenizer

    monkeypatch.setattr("regraft.objectives.document.questions.is_answered", lambda *asked: bool(asked[2]))
    monkeypatch.setattr("regraft.objectives.distillation.worker.Reply", lambda text, _=False: Reply(text))
    with serve_teacher(reply) as (server, _):
        writer = {"document.writer": "large", "document.writer_url": server["distill.url"], "distill.max_new_tokens": 4}
        run = train(inputs_of(config_file, handbook | writer).run)
    store, decode = StudentStore(run.data.folder), AutoTokenizer.from_pretrained(base).decode
    ours, theirs = store[0], store.sequences[0]
    assert re.match(r"<\|im_start\|>user\nWhat goes with \w+\?<", decode(ours.input_ids))
    assert ROOMS[5] in decode(theirs.input_ids)
    assert theirs.labels[-ours.label_count - 1 :] == ours.labels[-ours.label_count - 1 :]


def test_from_a_folder_to_a_champion_and_to_erasing_a_file(handbook, retrain, regraft, base):
    first = regraft("init", "docs", f"--base={base}")
    assert (first["task"], first["config"]["gate"]["metric"]) == ("document", "token_f1")
    own = [
        {"question": f"What goes with  {one.split()[0]}, then?", "answer": one.split()[-1][:-1], "context": one}
        for one in ROOMS
    ]
    handbook |= {"data.eval": str(write_jsonl(Path("own.jsonl"), own)), "gate.min_gain": -1, "train.max_steps": 2}
    with serve_teacher(reply) as (server, requests):
        result = retrain(handbook | server)
        assert (result["gate"]["metric"], result["gate"]["promoted"], result["findings"]["rows"]) == (
            "token_f1",
            True,
            8,
        )
        assert "Student, without the passage" in Path(result["run_dir"], "report.html").read_text()
        assert retrain(handbook | server)["skipped"]
        assert regraft("erase", "tiny", "docs/annex.html", "--yes")["versions"] == [1]
        assert "RoomG" not in next(home("replies").rglob("*.jsonl")).read_text()
        requests.clear()
        assert retrain(handbook | server | {"gate.hold_suspicious": False})["data"]["train_rows"] == 5
    assert not requests


def test_init_takes_a_single_text_file_or_a_folder_of_tables_as_before(regraft, base):
    write("a.txt", "Some prose.")
    assert regraft("init", "docs/a.txt", f"--base={base}")["task"] == "text"
    write_jsonl(Path("rows/a.jsonl"), [{"prompt": "a", "completion": "b"}])
    for name in ("README", "notes", "todo"):
        Path(f"rows/{name}.md").write_text("Rows.")
    assert regraft("init", "rows", f"--base={base}")["task"] == "completion"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.prompt": "{q}", "data.completion": "{a}"}, "data.prompt has no effect on the task 'document'"),
        ({"data.train": "nowhere"}, "data.train: .*nowhere"),
        ({"data.train": "docs/*.docx"}, "holds no documents"),
        ({"data.eval": "eval.jsonl"}, "line 1: beside documents, a row needs a 'question' and an 'answer'"),
        ({"distill.max_calls": 40}, "up to 64 calls"),
    ],
)
def test_bad_input_is_refused_before_any_call(handbook, config_file, settings, message):
    with serve_teacher(reply) as (server, requests), pytest.raises(InputError, match=message):
        inputs_of(config_file, handbook | server | settings).dry_run.validate()
    assert not requests


def test_a_passage_has_the_headings_above_it_and_a_spanning_cell_is_in_each_row():
    write("a.md", "# Acme\n## Oslo\n### Hours\nFrom 8.\n## Rome\n### Hours\nFrom 9.\n## Staff\nTen.")
    write(
        "b.html",
        "<head><title>Desks</title><body><table><tr><th>Town<th>Floor<tr><td rowspan=2>Oslo<td>1<tr><td>2</table>",
    )
    assert passages() == [
        ("Acme: Oslo: Hours", "From 8."),
        ("Acme: Rome: Hours", "From 9."),
        ("Acme: Staff", "Ten."),
        ("Desks", "Town: Oslo; Floor: 1\nTown: Oslo; Floor: 2"),
    ]


@pytest.mark.parametrize("erased", ["docs/annex.html", "old/annex.html"])
def test_erasing_reaches_every_version_of_a_file_and_bars_only_the_given_one(
    handbook, retrain, regraft, config_file, erased
):
    handbook |= {"data.eval_fraction": 0.4, "gate.min_gain": -1, "train.max_steps": 1, "gate.hold_suspicious": False}
    write("annex.html", "".join(f"<p>Safe{n} is at Vault{n}.</p>" for n in range(10)))
    shutil.copytree("docs", "old")
    with serve_teacher(reply) as (server, _):
        result = retrain(handbook | server)
        write("annex.html", Path("docs/annex.html").read_text().replace("Vault9", "Cellar"))
        inputs_of(config_file, handbook | server).rows  # noqa: B018
        scored = Path(result["run_dir"], "eval", "candidate.jsonl").read_text()
        question = re.search(r"What goes with Safe\d\?", scored)[0]
        Path(result["run_dir"], "report.html").write_text(f'<tr><td class="text">user: {question}</td></tr>')
        assert regraft("erase", "tiny", erased, "--yes")["versions"] == [1]
        assert [file for file in home().rglob("*") if file.is_file() and re.search(rb"Safe\d", file.read_bytes())] == []
        taught = answers(inputs_of(config_file, handbook | server))
    assert (len(taught), taught.get("Safe9")) == ((15, "Cellar") if erased.startswith("old") else (5, None))


def test_the_calls_of_writer_and_teacher_count_together(handbook, config_file):
    with serve_teacher(reply) as (server, requests):
        writer = {"document.writer": "other", "document.writer_url": server["distill.url"], "distill.max_calls": 40}
        with pytest.raises(InputError, match="up to 64 calls"):
            inputs_of(config_file, handbook | server | writer).dry_run.validate()
    assert not requests
