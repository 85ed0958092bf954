"""Every kind of reward, as a reward and as a metric."""

from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from regraft import InputError, load_config
from regraft.config.schema.evaluation import metric_name
from regraft.data.formats import Layout
from regraft.data.rows import Row
from regraft.evaluation.results import EvalFolder
from regraft.evaluation.rewards.records import Attempt
from regraft.evaluation.rewards.rewarding import Rewarder, total_reward
from regraft.models.metadata import PromptFormat
from regraft.objectives.registry import objective_for
from regraft.runs.run import ensure_merged
from regraft.runs.scorers import find_scorers

from preferences import pair_rows
from rewards import function
from tiny import byte_tokenizer, chat, save_base

PLAIN, CHAT = {"prompt": "It was", "completion": " good", "level": 3}, chat("Q", "good")


def attempts(row, *texts, line=1):
    sample = Layout(PromptFormat(task="chat" if "messages" in row else "completion")).read(row)
    asked = Attempt.at(Row(row, f"rows.jsonl line {line}"), sample)
    return [asked._replace(text=text, reference="good", prompt="whole", ids=[len(text)]) for text in texts]


@pytest.fixture
def scores(config_file):
    def of(reward, given, **settings):
        scorers = find_scorers(load_config(config_file, {"rl.rewards": [reward], **settings}), objective_for("rl"))
        return list(Rewarder(scorers).scores(scorers.rewards[0], given))

    return of


@pytest.mark.parametrize(
    ("reward", "expected"), [("exact_match", [1, 0, 1]), ("empty_answers", [0, -1, 0]), ("answer_length", [-4, 0, -4])]
)
def test_a_built_in_metric_sees_no_thinking_and_counts_in_its_own_direction(scores, reward, expected):
    assert scores(reward, attempts(PLAIN, "good", "", "<think>hm</think>\ngood")) == expected


@pytest.mark.parametrize(
    ("source", "row", "expected"),
    [
        (
            "def f(prediction, reference, prompt, row):\n"
            "    return len(prediction + reference + prompt) * row['level']",
            PLAIN,
            [30, 33],
        ),
        ("async def f(a, b): return len(a)\nf.higher_is_better = False", PLAIN, [-1, -2]),
        (
            "def f(prompts, completions, level, **_):\n"
            "    return [len(p + c) * n for p, c, n in zip(prompts, completions, level)]",
            PLAIN,
            [21, 24],
        ),
        (
            "def f(prompts, completions):\n"
            "    return [len(c[0]['content']) + len(p[0]) for p, c in zip(prompts, completions)]",
            CHAT,
            [3, 4],
        ),
        (
            "async def f(completion_ids, trainer_state, **_):\n"
            "    return [None, completion_ids[1][0] + trainer_state.global_step]",
            CHAT,
            [None, 3],
        ),
        (
            "import torch\ndef f(completions, log_metric, **_): return log_metric('a', 1) or torch.tensor([1, 2])",
            PLAIN,
            [1, 2],
        ),
    ],
)
def test_a_function_has_the_signature_of_a_metric_or_of_trls_rewards(scores, source, row, expected):
    assert scores(function(source, "f"), attempts(row, "a", "ab")) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise KeyError('secret')", "failed on this row with KeyError: 'secret'"),
        ("raise SystemExit", "failed on this row with SystemExit"),
        ("return [float('nan')]", "is nan on this row"),
        ("return [float('inf')]", "is inf on this row"),
        ("return ['high']", "failed on this row with ValueError"),
        ("return [1, 2]", "failed .* it returned 2 rewards for 1 answers"),
        ("return 1", "failed on this row with TypeError"),
        ("import time; time.sleep(99)", "gave no result on this row within 0.002 minutes"),
        ("while True: pass", "gave no result on this row"),
    ],
)
def test_a_function_that_fails_or_hangs_is_named_with_the_row(scores, body, message):
    reward = function(f"def f(completions):\n    if completions == ['fine']: return [1]\n    {body}", "f")
    with pytest.raises(InputError, match=rf"^rows.jsonl line 2: the reward .*f.py:f {message}"):
        scores(reward, attempts(PLAIN, "fine") + attempts(PLAIN, "odd", line=2), **{"train.stall_minutes": 0.004})


def test_its_message_is_kept_back_where_text_is(scores):
    with pytest.raises(InputError, match=r"KeyError, whose message is in debug.log"):
        scores(function("def f(a, b): raise KeyError(a)", "f"), attempts(PLAIN, "x"), **{"evaluate.log_text": False})


def test_rewards_are_weighted_and_one_without_a_score_adds_nothing(config_file):
    config = load_config(config_file, {"rl.rewards": "bleu,chrf", "rl.reward_weights": "2,-1"})
    rewards = find_scorers(config, objective_for("rl")).rewards
    assert [total_reward(rewards, own) for own in ([3, 1], [None, 1], [None, None])] == [5, -1, None]


def foreign(folder, encoder=None, labels=("bad", "good"), **settings):
    source = encoder or save_base(Path("decoder"), **settings)
    transformers.set_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        source, id2label=dict(enumerate(labels)), initializer_range=1.0
    )
    model.save_pretrained(folder), (tokenizer := AutoTokenizer.from_pretrained(source)).save_pretrained(folder)
    return lambda *texts, **options: (
        model.eval()(**tokenizer(*texts, return_tensors="pt", **options)).logits[0].detach()
    )


def test_a_classifier_of_transformers_gives_its_labels_probability(scores, encoder):
    logits = foreign("judge", encoder)
    expected = [logits(text).softmax(0)[1].item() for text in ("It was fine", "It was a very long day", "cats")]
    given = attempts(PLAIN, " fine", " a very long day") + attempts(CHAT, "cats")
    assert scores("./judge#good", given) == pytest.approx(expected, abs=1e-5)
    for name, message in [("./judge", "as in .*judge#good"), ("./judge#god", "no label 'god'. Did you mean 'good'")]:
        with pytest.raises(InputError, match=message):
            scores(name, given)


def test_another_tools_reward_model_reads_a_pair_a_chat_or_the_whole_text(scores, encoder):
    given, texts = attempts(PLAIN, " fine", " not at all"), [" fine", " not at all"]
    logits = foreign("pair", encoder, ["score"])
    assert scores("./pair", given) == pytest.approx([logits("It was", text).item() for text in texts], abs=1e-4)
    logits = foreign("whole", labels=["score"], tokenizer=byte_tokenizer(None))
    assert scores("./whole", given) == pytest.approx([logits(f"It was{text}").item() for text in texts], abs=1e-4)
    logits = foreign("chat", labels=["score"], pad_token_id=0)
    chats = [byte_tokenizer().apply_chat_template(chat("It was", text)["messages"], tokenize=False) for text in texts]
    assert scores("./chat", given) == pytest.approx([logits(text).item() for text in chats], abs=1e-4)


def test_a_language_model_is_no_reward(scores, base):
    with pytest.raises(InputError, match="neither a reward model nor a classifier"):
        scores(str(base), [])


def test_a_classifier_of_regrafts_is_a_reward(scores, plan_classifier, train, regraft):
    ensure_merged(run := train(plan_classifier()))
    (found,) = regraft("predict", run.folder.root, "some text")["predictions"]
    for label, probability in found["scores"].items():
        assert scores(f"{run.folder.root}#{label}", attempts(CHAT, "some text")) == pytest.approx(
            [probability], abs=1e-5
        )


def test_a_reward_model_is_a_metric_that_the_gate_can_go_by(plan, train, retrain, base):
    ensure_merged(run := train(plan(pair_rows(22), task="reward_model")))
    result = retrain({"gate.metric": str(run.folder.merged), "evaluate.templates": {"other": "{prompt}!"}})
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(run.folder.merged),
        AutoTokenizer.from_pretrained(base),
    )
    assert (result["gate"]["metric"], result["gate"]["rows"]) == ("merged", 7)
    for row in EvalFolder(root=Path(result["run_dir"], "eval")).outcomes("candidate"):
        text = tokenizer.apply_chat_template(chat(row.prompt, row.prediction)["messages"], tokenize=False)
        assert row.scores["merged"] == pytest.approx(
            model(torch.tensor([tokenizer.encode(text)])).logits.item(), abs=1e-4
        )


@pytest.mark.parametrize(
    ("metric", "name"),
    [("models:/rm@champion", "rm:champion"), ("models:/rm/3", "rm:3"), ("org/sst-2#Very good!", "sst-2:Very_good_")],
)
def test_a_models_name_in_results_fits_mlflow(metric, name):
    assert metric_name(metric) == name


def test_paths_are_those_beside_the_config(tmp_path, config_file):
    (tmp_path / "sub" / "a" / "rm").mkdir(parents=True)
    (tmp_path / "sub" / "models.py").touch()
    (more := tmp_path / "sub" / "more.yaml").write_text(
        "rl: {rewards: [a/rm#x, org/hub, 'models:/rm@champion', r.py:f]}"
    )
    expected = [f"{more.parent}/a/rm#x", "org/hub", "models:/rm@champion", f"{more.parent}/r.py:f"]
    assert load_config([config_file, more]).rl.rewards == expected


def test_bleu_compares_an_answer_with_its_own_rows_reference(scores):
    (own,), (other,) = attempts(PLAIN, "one two three four"), attempts(PLAIN, "", line=2)
    assert scores("bleu", [own, other._replace(reference=own.text)]) == [0, 0]
