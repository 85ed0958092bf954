"""The loss against a textbook loop that holds the teacher beside the student, and the cached top tokens."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft import InputError
from regraft.objectives.distillation import worker
from regraft.objectives.distillation.loss import SoftTargets
from regraft.objectives.distillation.store import StudentStore
from regraft.runs.run import ensure_merged, ready_for_training
from regraft.training.checkpoints import read_history

from reference import (
    assert_matches_plain_training,
    assert_same_weights,
    forget_after,
    state_of,
    textbook_loop,
    weights_of,
    with_adapter,
)
from teachers import save_teacher
from tiny import CHATML, byte_tokenizer, chat, parity_rows, sentencepiece_tokenizer


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


@pytest.fixture
def plan_student(plan, teacher):
    def prepare(rows=None, **overrides):
        usual = {"distill__teacher": teacher, "distill__top_k": "all", "data__eval_fraction": 0, "train__max_steps": 4}
        return plan(rows or parity_rows(16), **usual | overrides)

    return prepare


def plain_kl(ours, theirs):
    return kl_div(ours.log_softmax(-1), theirs.log_softmax(-1), reduction="sum", log_target=True)


def kl_of_top(kept):
    def divergence(ours, theirs):
        top = theirs.topk(kept).indices
        p, q = (one.double().softmax(-1).gather(1, top) for one in (theirs, ours))
        p, q = (torch.cat([one, 1 - one.sum(1, keepdim=True)], 1) for one in (p, q))
        return (p * (p / q).log()).sum().float()

    return divergence


def assert_follows_a_textbook_loop(run, teacher, divergence=plain_kl, before=lambda ids: []):
    """`before` gives the tokens that only the teacher reads."""
    larger, weight = AutoModelForCausalLM.from_pretrained(teacher), run.config.distill.answer_weight

    def loss_of(model, sequences):
        total = count = 0
        for ids, labels in sequences:
            trained = (labels := torch.tensor(labels[1:])) != -100
            with torch.no_grad():
                theirs = larger(torch.tensor([before(ids) + ids])).logits[0, -len(ids) : -1][trained]
            ours = model(torch.tensor([ids])).logits[0, :-1][trained]
            total += (1 - weight) * divergence(ours, theirs) + weight * cross_entropy(
                ours, labels[trained], reduction="sum"
            )
            count += trained.sum()
        return total / count

    student = with_adapter(run.base.folder, run.folder.initial_adapter, is_trainable=True)
    weights, losses, norms = textbook_loop(run, student, loss_of)
    history = read_history(run.folder.history)
    assert [step.loss for step in history] == pytest.approx(losses, rel=1e-4)
    assert [step.grad_norm for step in history] == pytest.approx(norms, rel=1e-3)
    assert_same_weights(weights_of(run.folder.adapter), weights, tolerance=1e-4)


@pytest.mark.parametrize("kept", [1, 5, 40])
def test_the_kernels_gradient_is_autograds(kept):
    torch.manual_seed(kept)
    ours, theirs, labels = 4 * torch.randn(9, 40), 4 * torch.randn(9, 40), torch.randint(40, (9,))
    chances, ids = theirs.softmax(1).topk(kept)
    rest = theirs.softmax(1).scatter(1, ids, 0).sum(1, keepdim=True)
    targets = SoftTargets(ids, chances, rest, labels[:, None], torch.full((9, 1), 0.3))
    losses, gradient = targets.loss_with_gradient(ours, torch.arange(9))
    divergence = (plain_kl if kept == 40 else kl_of_top(kept))(ours.requires_grad_(), theirs)
    (expected := 0.7 * divergence + 0.3 * cross_entropy(ours, labels, reduction="sum")).backward()
    torch.testing.assert_close((losses.sum(), gradient), (expected.detach(), ours.grad), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"train__micro_batch_tokens": 64},
        {"task": "completion", "train__fast_path": False},
        {"distill__answer_weight": 0.4, "train__zero": 3},
        {"lora__whole_modules": ["lm_head"], "train__activation_checkpointing": True},
    ],
    ids=str,
)
def test_with_all_tokens_the_loss_and_its_gradient_are_those_of_plain_kl(
    plan_student, train, teacher, monkeypatch, settings
):
    monkeypatch.setattr("regraft.forward.losses.CHUNK", 7)
    run = train(plan_student(**settings))
    assert state_of(run).takes_packs == ("train__fast_path" not in settings)
    assert_follows_a_textbook_loop(run, teacher)


def test_the_tokens_beyond_the_top_ones_count_as_one(plan_student, train, teacher):
    assert_follows_a_textbook_loop(train(plan_student(distill__top_k=3)), teacher, kl_of_top(3))


def test_documents_are_distilled_at_every_token(plan_student, train, teacher):
    rows = [{"text": f"the quick brown fox {n} " * (1 + n % 3)} for n in range(8)]
    assert_follows_a_textbook_loop(train(plan_student(rows, data__max_length=12)), teacher)


def test_the_base_teaches_every_turn_with_a_context_that_only_it_sees(plan_student, train, base):
    rows = [chat(f"is {n} even?", "no", "really?", "yes", rule=f"rule {n}") for n in range(7)]
    Path("rules.md").write_text("Obey {rule}, at $5 {{each}}.\n")
    run, tokenizer = (
        train(plan_student(rows, distill__teacher=None, distill__context="rules.md")),
        AutoTokenizer.from_pretrained(base),
    )

    def system_turn(ids):
        number = tokenizer.decode(ids).split("is ")[1][0]
        return tokenizer.encode(f"<|im_start|>system\nObey rule {number}, at $5 {{each}}.<|im_end|>\n")

    assert_follows_a_textbook_loop(run, base, before=system_turn)
    assert "Obey" not in (run.folder.adapter / "regraft.json").read_text()


def test_a_student_ends_with_its_own_token_where_the_teacher_would_end(plan_student, train, tmp_path):
    tokenizer = byte_tokenizer(CHATML.replace("<|im_end|>", "<|endoftext|>"))
    teacher = save_teacher(tmp_path / "other", tokenizer=tokenizer, padding=5)
    run = plan_student(parity_rows(1), distill__teacher=teacher)
    ready_for_training(run)
    lines = worker.open_table(Path(run.train_job.settings["top_tokens"]))
    asked = "<|im_start|>user\nis 0 even?\n<|endoftext|>\n<|im_start|>assistant\nyes"
    logits = AutoModelForCausalLM.from_pretrained(teacher)(torch.tensor([tokenizer.encode(asked)])).logits
    expected, found = (
        logits[0, -1, :-5].softmax(0).tolist(),
        dict(zip(lines["ids"][-1], lines["chances"][-1], strict=True)),
    )
    assert (found[0], found[2], found[9]) == pytest.approx((0, expected[0] + expected[2], expected[9]), rel=1e-3)


@pytest.mark.parametrize("zero", [0, 3])
def test_two_processes_give_the_same_adapter_although_one_is_sometimes_idle(plan_student, train, teacher, zero):
    run = train(plan_student(train__ranks=2, train__zero=zero, train__micro_batch_tokens=64))
    assert state_of(run).ranks == 2
    assert_follows_a_textbook_loop(run, teacher)


def test_a_resumed_run_ends_with_the_same_weights_and_merges(plan_student, train):
    run = train(plan_student(train__save_every=2, distill__top_k=8))
    unbroken = weights_of(run.folder.adapter)
    forget_after(run, 2)
    assert state_of(train(run)).resumed_from_step == 2
    assert_same_weights(weights_of(run.folder.adapter), unbroken, tolerance=0)
    assert not ensure_merged(run)


def test_a_later_night_runs_the_teacher_only_on_new_rows(plan_student, train, teacher, monkeypatch):
    monkeypatch.setattr(worker, "_top_tokens", spy := mock.Mock(wraps=worker._top_tokens))
    ready_for_training(plan_student(parity_rows(12)))
    spy.reset_mock()
    run = train(plan_student(parity_rows(14, start=1)[::-1]))
    assert sum(len(call.args[-1]) for call in spy.call_args_list) == 3
    assert_follows_a_textbook_loop(run, teacher)


def test_whatever_changes_the_lesson_starts_a_new_run(plan_student, teacher, tmp_path):
    other = save_teacher(tmp_path / "other", initializer_range=0.2)
    changes = [
        {},
        {"distill__teacher": other},
        {"distill__top_k": 4},
        {"distill__answer_weight": 0.5},
        {"distill__context": "Be"},
    ]
    runs = [plan_student(**one) for one in changes]
    assert len({run.id for run in runs}) == len(changes)
    assert plan_student(distill__concurrency=9, distill__max_calls=5).id == runs[0].id
    assert not {*StudentStore(runs[0].data.folder).contents()} & {*StudentStore(runs[-1].data.folder).contents()}


def test_a_teacher_with_another_tokenizer_supplies_text_alone_and_the_run_says_so(plan_student, train, tmp_path):
    teacher = save_teacher(tmp_path / "other", tokenizer=sentencepiece_tokenizer())
    rows = [{"prompt": row["prompt"]} for row in parity_rows(8)]
    run = train(plan_student(rows, distill__teacher=teacher, distill__max_new_tokens=5))
    assert "has another tokenizer than the student, and so supplies text alone" in run.data.summary.warnings[-1]
    assert_matches_plain_training(run)
    assert "teaches nothing here" in plan_student(distill__teacher=teacher).data.summary.warnings[-1]


def test_a_row_that_is_too_long_for_the_teacher_is_dropped_with_a_warning(plan_student, tmp_path):
    teacher = save_teacher(tmp_path / "short", max_position_embeddings=64)
    summary = plan_student(
        [*parity_rows(3), {"prompt": "#" * 70, "completion": "a"}], distill__teacher=teacher
    ).data.summary
    assert (summary.counts.train_rows, summary.counts.dropped_rows) == (3, 1)
    assert "the teacher cannot read all of it" in summary.warnings[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distill__teacher": None}, "distill.top_k has no effect without a teacher"),
        ({"distill__teacher": "./nowhere"}, "distill.teacher is run here, since it has no url: .* is not a folder"),
        ({"task": "preference"}, "distill has no effect on the task 'preference'"),
        ({"distill__context": "{passage}"}, "line 1: distill.context needs the column 'passage'"),
        ({"distill__context": "rules.txt"}, "distill.context: cannot read"),
        ({"distill__options": {"seed": 1}}, "distill.options are for a server"),
        ({"distill__url": "localhost:8000"}, "distill.url is no web address"),
        ({"distill__labels": "a,b"}, "distill.labels is for a classifier"),
        ({"data__text": "{prompt}", "distill__context": "Be"}, "goes before a prompt, but the task is 'text'"),
    ],
)
def test_bad_settings_are_refused(plan_student, settings, message):
    with pytest.raises(InputError, match=message):
        plan_student(**settings)


def test_an_embedder_is_no_teacher(plan_student, encoder):
    with pytest.raises(InputError, match="writes no text"):
        plan_student(distill__teacher=encoder)
