"""Scores against the base, the gate's check of a model's own answers, feedback, and whole flows."""

import json
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft import InputError, load_config
from regraft.data.readers import rows_of
from regraft.data.tokenize import EMPTY
from regraft.evaluation.metrics.preferences import preference_scores, repetition
from regraft.evaluation.results import EvalFolder
from regraft.gate.degeneration import check_degeneration
from regraft.gate.policy import judge
from regraft.runs.current_rows import CurrentFiles
from regraft.tracking.store import tracking_uri
from regraft.training.checkpoints import read_history

from preferences import log_prob, pair_rows, thumb_rows
from tiny import chat, colour_rows, outcome, parity_rows, write_jsonl
from traced import trace

PROSE = "the quick brown fox jumps over a lazy dog near river {}"


def colour_pairs(count, start=0):
    wrong = {"red": "green", "green": "blue", "blue": "red"}
    return [row | {"rejected": wrong[row["label"]]} for row in colour_rows(count, start)]


def test_scores_are_those_of_plain_transformers_against_the_base(plan, finish, base, regraft, config_file):
    files = {"data.train": pair_rows(22), "data.eval": [*pair_rows(6, start=100), *thumb_rows(6, start=200)]}
    files["evaluate.sets.forgetting"], files["evaluate.sets.more"] = parity_rows(4, start=300), pair_rows(3, start=400)
    settings = {key: write_jsonl(Path(f"{key}.jsonl"), rows) for key, rows in files.items()}
    contest = finish(run := plan(**settings))
    folder, tokenizer = EvalFolder(root=run.folder.eval), AutoTokenizer.from_pretrained(base)
    merged, untrained = map(AutoModelForCausalLM.from_pretrained, (run.folder.merged, base))

    @torch.no_grad()
    def of(model, row, answer):
        example = EMPTY.followed_by(tokenizer.encode(row.prompt), [*tokenizer.encode(answer), tokenizer.eos_token_id])
        return log_prob(model, example).item()

    rows = folder.outcomes("candidate")
    gains = {row.row_id: [of(merged, row, one) - of(untrained, row, one) for one in _answers(row)] for row in rows}
    pairs, thumbs = ([row for row in rows if ("label" in row.row) == has] for has in (False, True))
    right = sum(gains[row.row_id][0] > gains[row.row_id][1] for row in pairs)
    area = roc_auc_score([row.row["label"] for row in thumbs], [gains[row.row_id][0] for row in thumbs])
    metrics = folder.scores().metrics
    assert metrics["candidate"]["preference_accuracy"] == pytest.approx((right + 6 * area) / 12)
    assert metrics["base"]["preference_accuracy"] == 0.5
    for row in rows:
        assert [one for one in row.log_ratios if one is not None] == pytest.approx(gains[row.row_id], abs=1e-3)
        assert row.base_loss[0] == pytest.approx(-of(untrained, row, row.prediction), rel=1e-4)
    good = [row for row in rows if row.row.get("label", True)]
    total = -sum(of(merged, row, _answers(row)[0]) for row in good)
    assert metrics["candidate"]["loss"] == pytest.approx(total / sum(row.label_tokens for row in good), rel=1e-4)
    assert list(folder.scores("forgetting").metrics["base"]) == ["loss", "exact_match"]
    assert folder.scores("more").metrics["base"]["preference_accuracy"] == 0.5
    by_loss = judge(run.config.gate.model_copy(update={"metric": "loss"}), folder, contest.titles)
    assert (by_loss.rows, by_loss.groups) == (12, 8)

    flags = [f"--{key}={path}" for key, path in settings.items() if key.startswith("data")]
    for model in (run.folder.merged, run.folder.adapter):
        alone = regraft("evaluate", model, config_file, *flags)["metrics"]["candidate"]
        assert alone == pytest.approx(metrics["candidate"], rel=1e-3)
    assert regraft("evaluate", base, config_file, *flags)["metrics"]["candidate"] == pytest.approx(metrics["base"])


def test_a_pair_that_a_model_cuts_elsewhere_than_the_base_is_left_out(plan, train, regraft, config_file):
    run = train(plan(pair_rows(9), data__system="Be brief", train__max_steps=1))
    file = write_jsonl(Path("long.jsonl"), [*pair_rows(2, start=99), pair_rows(1)[0] | {"rejected": "#" * 99}])
    found = regraft("evaluate", run.folder.adapter, config_file, f"--data.eval={file}", "--data.max_length=80")
    assert found["details"]["candidate"]["too_long"] == 1


def test_a_sweep_and_an_incremental_night(plan, retrain, regraft, config_file):
    rows = {"data.train": str(write_jsonl(Path("pairs.jsonl"), pair_rows(40))), "data.eval_fraction": 0.3}
    rows |= {"data.eval": None, "gate.check_answers": False, "gate.min_gain": -1, "retrain.incremental": True}
    assert retrain(rows)["gate"]["outcome"] == "promoted"
    write_jsonl(Path("pairs.jsonl"), pair_rows(44))
    night = retrain(rows)
    assert night["train"]["kind"] == "incremental"
    assert read_history(Path(night["run_dir"], "steps.jsonl"))[0].loss == pytest.approx(0.6931, abs=1e-4)
    swept = regraft(
        "sweep", config_file, "--data.train=pairs.jsonl", "--data.eval=null", "--sweep.space.preference.beta=[0.1,1]"
    )
    assert [trial["status"] for trial in swept["trials"]] == ["ok", "ok"]


def _answers(row):
    return [row.row[name] for name in ("chosen", "rejected", "completion") if name in row.row]


def test_thumbs_of_one_kind_are_compared_with_no_gain():
    rows = [outcome(number, log_ratios=(None, gain)) for number, gain in enumerate([-1.0, 0.0, 2.0])]
    assert preference_scores(rows) == [1, 0.5, 0]


@pytest.mark.parametrize(
    ("text", "share"),
    [("", 0), ("a b c d", 0), ("Great! great! GREAT! great!", 4 / 6), ("很好" * 5, 6 / 8), ("a" * 200, 7 / 8)],
)
def test_repetition(text, share):
    assert repetition(text) == pytest.approx(share)


@pytest.mark.parametrize(
    ("answer", "loss", "broken"),
    [
        (PROSE.format, 2.9, []),
        (lambda n: PROSE.format(n) * (n % 4 > 0), 1, ["empty_answers"]),
        (lambda n: f"{n} " + "so good " * 6, 1, ["repetition"]),
        (lambda n: "It is wonderful.", 1, ["same_answers"]),
        (lambda n: " ".join(f"{n}w{at}" for at in range(40)), 1, ["answer_length"]),
        (PROSE.format, 3.1, ["base_loss"]),
    ],
)
def test_each_kind_of_degeneration_is_found_and_nothing_else(answer, loss, broken):
    """The base's loss is 1 on its own answers, and 2 on the good ones."""
    base = [outcome(n, prediction=PROSE.format(n), reference=f"a {n}", base_loss=(9, 9), loss_sum=2) for n in range(20)]
    candidate = [outcome(n, prediction=answer(n), base_loss=(10 * loss, 10)) for n in range(20)]
    assert [check.metric for check in check_degeneration(candidate, base) if not check.passed] == broken


def test_so_is_a_model_under_which_the_good_answers_have_become_unlikely():
    models = ([outcome(n, loss_sum=loss) for n in range(9)] for loss in (2.1, 1))
    assert [check.metric for check in check_degeneration(*models) if not check.passed] == ["loss"]


def test_answers_may_be_as_alike_and_as_long_as_the_good_ones():
    base = [outcome(n, prediction=str(n), reference="word " * 50, base_loss=(1, 1)) for n in range(20)]
    candidate = [outcome(n, prediction="word " * 50, base_loss=(1, 1)) for n in range(20)]
    assert [check.passed for check in check_degeneration(candidate, base)] == [True] * 7


@pytest.mark.parametrize(("of_base", "of_champion", "passes"), [(1, 1, True), (1, 0, False), (0, 1, False)])
def test_a_champion_makes_a_limit_stricter_and_never_looser(of_base, of_champion, passes):
    models = ([outcome(n, cut_short=is_cut) for n in range(9)] for is_cut in (1, of_base, of_champion))
    assert {check.metric: check.passed for check in check_degeneration(*models)}["endless_answers"] == passes


def test_preferences_improve_a_champion_and_a_model_that_has_learnt_to_gush_is_refused(retrain, colours, regraft):
    assert retrain(colours(known=2, gate__confidence=0.5))["gate"]["outcome"] == "promoted"
    files = {"data.train": colour_pairs(48), "data.eval": colour_pairs(36, start=100)}
    settings = colours(task="preference", lora__continue_from="models:/tiny@champion", gate__hold_suspicious=False)
    settings |= {key: str(write_jsonl(Path(f"{key}.jsonl"), rows)) for key, rows in files.items()}
    settings |= {"gate.metric": "preference_accuracy", "gate.confidence": 0.5, "preference.sft_weight": 1}

    # The rows cause the failure. Where too high a learning rate would end depends on the CPU's rounding.
    gushing_rows = [row | {"label": row["label"] + "!" * 12} for row in files["data.train"]]
    gushing = settings | {"data.train": str(write_jsonl(Path("gushing.jsonl"), gushing_rows)), "train.lr": 0.005}
    wild = retrain(gushing)
    assert wild["metrics"]["candidate"]["preference_accuracy"] > wild["metrics"]["champion"]["preference_accuracy"]
    assert (wild["gate"]["outcome"], "A guard blocks" in wild["gate"]["reason"]) == ("rejected", True)
    assert "endless_answers" in [guard["metric"] for guard in wild["gate"]["guards"] if not guard["passed"]]
    # Another step count trains anew on the same reference scores. The unreachable gain keeps the champion in place.
    unchecked = retrain(gushing | {"train.max_steps": 41, "gate.check_answers": False, "gate.min_gain": 0.9})
    assert [guard["metric"] for guard in unchecked["gate"]["guards"]] == ["recall"]
    assert ["score_reference" in night["cached"] for night in (wild, unchecked)] == [False, True]

    result = retrain(settings)
    assert (result["gate"]["outcome"], result["gate"]["compared_with"]) == ("promoted", 1), result["gate"]
    assert result["metrics"]["champion"] == wild["metrics"]["champion"]
    assert regraft("predict", "models:/tiny@champion", "item 900 c")["predictions"][0]["prediction"] == "blue"
    assert json.loads(Path(result["merged_dir"], "regraft.json").read_text())["format_version"] == 2
    logged = MlflowClient(tracking_uri()).get_run(result["mlflow_run_id"]).data.metrics
    assert (logged["train/accuracy"], logged["train/reward_good"] > logged["train/reward_bad"]) == (1, True)
    report = Path(result["run_dir"], "report.html").read_text()
    assert all(words in report for words in ("The metrics of training", "Good answer", "Guard holds"))
    assert retrain(settings)["skipped"]


def test_a_champion_that_cannot_read_the_rows_is_named_before_training(retrain, colours):
    retrain(colours(gate__confidence=0.5, train__max_steps=20))
    rows = {"data.train": str(write_jsonl(Path("pairs.jsonl"), pair_rows(40))), "data.eval": None}
    with pytest.raises(InputError, match="version 1 was trained with a prompt template"):
        retrain(rows)
    with pytest.raises(InputError, match=r"version 1 cannot be asked in the format .* needs the column 'text'"):
        retrain(rows | {"task": "preference", "data.prompt": "{prompt}", "data.completion": "{chosen}"})


@pytest.mark.parametrize(
    ("own", "asked", "settings", "expected"),
    [
        (pair_rows(1), {"prompt": "Q"}, {}, lambda answer, **more: {"prompt": "Q", "chosen": answer, **more}),
        (
            [{"text": "a", "good": "b", "rejected": "c"}],
            {"prompt": "Q"},
            {"data.prompt": "{text}", "data.completion": "{good}"},
            lambda answer, **more: {"text": "Q", "good": answer, **more},
        ),
        (
            [{"text": "a", "label": "b", "rejected": "c"}],
            {"prompt": "Q"},
            {"data.prompt": "{text}", "data.completion": "{label}"},
            lambda answer, **more: (
                {"text": "Q", "label": answer} | ({"kto_tag": more["label"]} if "label" in more else more)
            ),
        ),
        (
            [],
            chat("Q"),
            {},
            lambda answer, rejected=None, **more: (
                chat("Q", answer, **more) | ({"rejected": chat("", rejected)["messages"][1:]} if rejected else {})
            ),
        ),
    ],
    ids=["texts", "templates", "answers under label", "chats"],
)
def test_thumbs_become_rows_and_a_correction_a_pair(config_file, plan, own, asked, settings, expected):
    trace(asked, "fine", good=True), trace(asked, "poor", good=False), trace(asked, "wrong", correction="right")
    trace(asked, "fine", good=True), trace(asked, "unjudged")
    sources = [str(write_jsonl(Path("own.jsonl").absolute(), own))] * bool(own) + [{"traces": "tiny"}]
    settings = settings | {"task": "preference", "data.train": sources, "data.eval": None}
    found = [row.fields for file in CurrentFiles(load_config(config_file, settings)).train for row in rows_of(file)]
    wanted = [expected("fine", label=True), expected("poor", label=False), expected("right", rejected="wrong")]
    assert sorted(found, key=json.dumps) == sorted([*own, *wanted], key=json.dumps)
    assert plan(**settings).data.summary.counts.train_sequences == 4 + 2 * len(own)


def test_an_answer_that_was_cut_short_is_never_the_bad_one(config_file, caplog):
    trace({"prompt": "Q"}, "too lo", good=False, finish_reason="length")
    trace({"prompt": "R"}, "too lo", correction="right", finish_reason="length")
    config = load_config(config_file, {"task": "preference", "data.train": {"traces": "tiny"}, "data.eval": None})
    found = [row.fields for file in CurrentFiles(config).train for row in rows_of(file)]
    assert found == [{"prompt": "R", "chosen": "right", "label": True}]
    assert "the rejected answer was cut short" in caplog.text
