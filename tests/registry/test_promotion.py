"""The registry, against a real MLflow server."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft import InputError
from regraft.data.chat import built_in
from regraft.errors import TransientError
from regraft.evaluation.results import EvalFolder
from regraft.registry import promotion
from regraft.registry.client import Registry
from regraft.registry.promotion import plan_comparison, promote_if_better
from regraft.registry.rollback import roll_back
from regraft.runs.run import ensure_merged
from regraft.system import lease
from regraft.tracking.artifacts import Artifacts
from regraft.tracking.tracker import Tracker

from servers import free_port, serve
from tiny import CHATML, byte_tokenizer, colour_rows, save_base, sentencepiece_tokenizer, write_jsonl


@pytest.fixture
def compete(plan, finish, on_server):
    def carry_out(overrides):
        run = plan(**overrides)
        return run, decide(run, finish(run))

    return carry_out


def decide(run, contest):
    return promote_if_better(run.candidate, contest, Tracker(run.config.name, run.name).run_id)


def history(regraft, name):
    return [(event["action"], event["version"], event["replaced"]) for event in regraft("status", name)["history"]]


def test_a_version_has_its_lineage_and_loads_with_nothing_but_the_server(compete, colours, on_server, regraft, base):
    run, _ = compete(colours(model__base=shutil.copytree(base, Path("base").resolve()), data__prompt='{"q": "{text}"}'))
    evaluated = EvalFolder(root=run.folder.eval).outcomes("candidate")[:2]
    for folder in ("home", "base"):
        shutil.rmtree(folder)
    address = f"models:/{on_server}@champion"
    version = MlflowClient().get_model_version_by_alias(on_server, "champion")
    lineage = {"base_revision": run.base.pin.revision, "data_digest": run.data.summary.counts.digest}
    assert lineage.items() <= version.tags.items()
    files = Path(mlflow.artifacts.download_artifacts(address, dst_path="download"))
    assert json.loads((files / "lineage.json").read_text())["config"] == run.config.shareable()
    assert "better than the base" in version.description.replace(" &emsp;", "") == (files / "README.md").read_text()

    served = mlflow.pyfunc.load_model(str(files))
    for row in evaluated:
        assert regraft("predict", address, row.row["text"])["predictions"][0]["prediction"] == row.prediction
        assert served.predict({"prompt": row.row["text"], "max_tokens": 9})[0]["choices"][0]["text"] == row.prediction


def test_the_champion_is_asked_in_its_own_format_and_never_on_rows_that_it_knows(compete, colours, tmp_path):
    compete(colours(known=2))
    known = [row | {"id": 1} for row in colour_rows(2)]  # the same prompts in rows that have changed
    held_out = write_jsonl(tmp_path / "more.jsonl", [*known, *colour_rows(36, start=100)])
    fresh = write_jsonl(tmp_path / "fresh.jsonl", colour_rows(48, start=200))
    other_base = save_base(tmp_path / "other", tokenizer=sentencepiece_tokenizer())
    settings = {"data__prompt": "Q: {text}\n", "data__completion": "it is {label}", "gate__metric": "loss"}
    run, decision = compete(colours(data__train=fresh, data__eval=held_out, model__base=other_base, **settings))
    asked = [EvalFolder(root=run.folder.eval).outcomes(role)[2] for role in ("champion", "candidate")]
    assert [(row.prompt.removeprefix("<s> "), row.reference) for row in asked] == [
        ("item 100 b\n", "green"),
        ("Q: item 100 b\n", "it is green"),
    ]
    assert (decision.metric, decision.rows, decision.rows_in_training) == ("loss_per_byte", 36, 2)

    renamed = write_jsonl(tmp_path / "renamed.jsonl", [{"body": "x", "label": "y"}])
    with pytest.raises(InputError, match=r"renamed.jsonl line 1: version \d cannot be asked .* column 'text'"):
        compete(colours(data__train=renamed, data__eval=renamed, data__prompt="{body}", train__max_steps=1))


def test_a_run_that_was_promoted_by_hand_over_a_champion_that_cannot_be_asked_can_be_repeated(
    compete, colours, plan, regraft, tmp_path
):
    compete(colours(known=2))
    renamed = write_jsonl(tmp_path / "renamed.jsonl", [{"body": "x", "label": "y"}])
    settings = colours(data__train=renamed, data__eval=renamed, data__prompt="{body}", train__max_steps=1)
    with pytest.raises(InputError, match="use 'regraft promote'"):
        compete(settings)
    regraft("promote", plan(**settings).folder.root)
    _, decision = compete(settings)
    assert (decision.outcome, decision.version, decision.compared_with) == ("unchanged", 2, None)


def test_a_champion_from_elsewhere_keeps_its_chat_template_and_its_calls_must_be_readable(
    plan, train, on_server, regraft, tmp_path
):
    own = CHATML.replace(
        "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %}"
    )
    regraft("promote", save_base(tmp_path / "served", tokenizer=byte_tokenizer(own)), f"--name={on_server}")
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "land", "arguments": {}}}]}
    rows = write_jsonl(tmp_path / "calls.jsonl", [{"messages": [{"role": "user", "content": "down"}, call]}])
    bare = save_base(tmp_path / "bare", tokenizer=byte_tokenizer(None))
    settings = {"data__train": rows, "data__eval": rows, "model__base": bare, "train__max_steps": 1}
    ensure_merged(run := train(plan(**settings)))
    formats = {
        role: next(iter(run.objective.formats_for(one, run.eval_sets[0]).values()))
        for role, one in plan_comparison(run.candidate).eval_models.items()
    }
    assert (formats["champion"].chat_template, formats["base"].chat_template.endswith(built_in("default"))) == (
        None,
        True,
    )
    with pytest.raises(InputError, match=r"In the format of version 1, .* cannot read the calls in 'land"):
        plan_comparison(plan(**settings, gate__metric="tool_call").candidate)


def test_rows_that_an_ancestor_was_trained_on_are_kept_out(compete, colours, tmp_path):
    parent, _ = compete(colours(known=1, name="parent"))
    fresh = write_jsonl(tmp_path / "fresh.jsonl", colour_rows(6, start=200))
    settings = {"data__train": fresh, "data__eval": tmp_path / "colours-1.jsonl", "train__max_steps": 1}
    run, decision = compete(colours(model__base=parent.folder.merged, **settings))
    assert all(row.in_training for row in EvalFolder(root=run.folder.eval).outcomes("candidate"))
    assert (decision.outcome, decision.rows, decision.rows_in_training) == ("rejected", 0, 16)


def test_a_guard_catches_forgetting(compete, colours, on_server):
    prose = write_jsonl(Path("prose.jsonl"), [{"text": f"the quick brown fox {n}"} for n in range(6)])
    guard = {"metric": "loss", "set": "prose", "max_drop": 0.01}
    _, decision = compete(colours(evaluate__sets={"prose": prose}, gate__guards=[guard]))
    assert (decision.outcome, decision.gain_low > 0, Registry(on_server).read().versions) == ("rejected", True, {})
    assert "loss on the set prose" in decision.reason
    assert compete(colours(evaluate__sets={"prose": prose}, gate__guards=[guard | {"max_drop": 9}]))[1].promoted


def test_with_manual_approval_a_winner_waits_as_challenger(compete, colours, on_server, regraft):
    outcomes = [compete(colours(gate__approval=approval))[1] for approval in ("manual", "manual", "auto")]
    assert [(one.outcome, one.version) for one in outcomes] == [("challenger", 1), ("unchanged", 1), ("unchanged", 1)]
    assert Registry(on_server).read().aliases == {"challenger": 1}
    assert regraft("promote", f"models:/{on_server}@challenger") == {"name": on_server, "version": 1, "previous": None}
    assert Registry(on_server).read().aliases == {"champion": 1}
    assert history(regraft, on_server) == [("challenger", 1, None), ("promoted by hand", 1, None)]


def test_what_is_served_today_can_be_the_first_champion(compete, colours, on_server, regraft, base):
    assert "Pass --name" in regraft("promote", base, status=2)
    words = ["promote", base, f"--name={on_server}", "--data.prompt=Q: {text}", "--data.completion={label}"]
    assert [regraft(*words)["previous"] for _ in range(2)] == [None, 1]
    run, decision = compete(colours())
    assert (decision.version, decision.compared_with) == (2, 1)
    assert EvalFolder(root=run.folder.eval).outcomes("champion")[0].prompt == "Q: item 100 b"
    assert regraft("promote", run.name)["version"] == 2


def test_a_version_that_plain_mlflow_registered_can_be_the_champion(compete, colours, on_server, base):
    model = {"model": AutoModelForCausalLM.from_pretrained(base), "tokenizer": AutoTokenizer.from_pretrained(base)}
    mlflow.transformers.save_model(model, "saved", task="llm/v1/completions", pip_requirements=[])
    client, run_id = MlflowClient(), Tracker(on_server, "theirs").run_id
    client.log_artifacts(run_id, "saved", "saved")
    client.create_registered_model(on_server)
    client.create_model_version(on_server, f"runs:/{run_id}/saved", run_id)
    client.set_registered_model_alias(on_server, "champion", "1")
    run, decision = compete(colours())
    metrics = EvalFolder(root=run.folder.eval).scores().metrics
    assert (decision.version, metrics["champion"], roll_back(on_server).version) == (2, metrics["base"], 1)


def test_rollbacks_go_ever_further_back_and_hold_when_the_version_is_deleted(compete, colours, on_server, regraft):
    run, _ = compete(colours(train__save_every=20, gate__min_gain=2))
    assert "no champion" in regraft("rollback", on_server, status=2)
    for model in (run.folder.initial_adapter, run.folder.checkpoints / "checkpoint-20"):
        regraft("promote", model)
    assert compete(colours(gate__metric="loss"))[1].version == 3
    assert [regraft("rollback", on_server)["version"] for _ in range(2)] == [2, 1]
    assert "no earlier champion" in regraft("rollback", on_server, status=2)
    assert history(regraft, on_server)[2:] == [("promoted", 3, 2), ("rolled back", 2, 3), ("rolled back", 1, 2)]
    MlflowClient().delete_model_version(on_server, "3")
    decision = compete(colours())[1]
    assert (decision.outcome, decision.passed, "rolled back" in decision.reason) == ("rejected", True, True)


def test_a_model_that_is_rolled_back_while_a_second_run_uploads_it_stays_out(
    plan, finish, colours, on_server, regraft, base, monkeypatch
):
    def overtaken(*arguments, upload=promotion.upload_entry):
        monkeypatch.setattr(promotion, "upload_entry", upload)
        assert decide(run, contest).version == 2
        roll_back(on_server)
        MlflowClient().delete_model_version(on_server, "2")
        return upload(*arguments)

    regraft("promote", base, f"--name={on_server}")
    contest = finish(run := plan(**colours()))
    monkeypatch.setattr(promotion, "upload_entry", overtaken)
    assert decide(run, contest) is None
    assert Registry(on_server).read().aliases == {"champion": 1}


@pytest.mark.parametrize("call", ["log_artifact", "set_registered_model_alias", "set_model_version_tag"])
def test_a_promotion_that_is_cut_off_is_finished_by_the_next_run(
    plan, finish, colours, on_server, regraft, monkeypatch, call
):
    def cut_off(*_):
        raise KeyboardInterrupt

    run = plan(**colours())
    contest = finish(run)
    with monkeypatch.context() as patch:
        patch.setattr(HttpArtifactRepository if call == "log_artifact" else MlflowClient, call, cut_off)
        with pytest.raises(KeyboardInterrupt):
            decide(run, contest)
    assert decide(run, plan_comparison(run.candidate)).version == 1
    state = Registry(on_server).read()
    assert (list(state.versions), state.aliases) == ([1], {"champion": 1})
    assert history(regraft, on_server) == [("promoted", 1, None)]


def test_of_two_winners_at_one_moment_one_is_promoted_and_the_other_must_compare_again(
    plan, finish, colours, on_server
):
    runs = [plan(**colours(known)) for known in (2, 3)]
    with ThreadPoolExecutor() as pool:
        decisions = list(pool.map(decide, runs, list(map(finish, runs))))
    assert sorted(decision.outcome if decision else "again" for decision in decisions) == ["again", "promoted"]
    assert list(Registry(on_server).read().versions) == [1]


def test_the_lock_admits_one_at_a_time(on_server, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 20)  # The pauses are a share of it.
    start, log = threading.Barrier(4), []

    def enter(registry):
        start.wait()
        with registry.locked():
            log.append("in")
            time.sleep(0.2)
            log.append("out")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(enter, [Registry(on_server) for _ in range(4)]))
    assert log == ["in", "out"] * 4


def test_a_stalled_holder_loses_the_lock_and_may_no_longer_write(on_server, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.5)
    with (
        Registry(on_server).locked() as stalled,
        Registry(on_server).locked(),
        pytest.raises(TransientError, match="too slowly"),
    ):
        stalled.appoint(1, "promoted", "")
    assert MlflowClient().get_registered_model(on_server).tags == {}


@pytest.mark.parametrize(
    "answer",
    [
        (404, {}, b"<html>Not found</html>"),
        (404, {}, b'{"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "no such workspace"}'),
        (403, {}, b'{"error_code": "PERMISSION_DENIED"}'),
        (200, {}, b"<html>Sign in</html>"),
        (200, {}, b"{}"),
        (503, {}, b""),
    ],
)
def test_a_registry_that_cannot_be_read_is_an_error_and_never_no_champion(monkeypatch, answer):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with serve(lambda *_: answer) as url:
        for address in (url, f"http://127.0.0.1:{free_port()}"):
            monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
            with pytest.raises(TransientError, match="MLFLOW_TRACKING_URI"):
                Registry("tiny").read()


def test_damaged_files_in_the_registry_and_a_newer_format_are_errors(compete, colours, on_server, regraft):
    run, _ = compete(colours())
    version = MlflowClient().get_model_version(on_server, "1")
    Artifacts(version.source).write("model/config.json", b"{}")
    shutil.rmtree(run.folder.root)
    assert "config.json does not match" in regraft("predict", f"models:/{on_server}/1", "a", status=1)
    assert "Did you mean '@champion'" in regraft("predict", f"models:/{on_server}@champ", "a", status=2)
    MlflowClient().set_model_version_tag(on_server, "1", "regraft.format", "3")
    assert "newer regraft" in regraft("status", on_server, status=2)
    assert "nothing called 'other'" in regraft("status", "other", status=2)


def test_a_weak_model_is_compared_with_the_best_past_champion_and_with_the_survivor_of_a_deleted_one(
    compete, colours, on_server, regraft, base
):
    compete(colours())
    regraft("promote", base, f"--name={on_server}")
    weak = colours(known=2, gate__policy="balanced")
    _, decision = compete(weak)
    assert (decision.outcome, decision.compared_with, decision.gain > 0) == ("rejected", 2, True)
    assert decision.reason.endswith("Version 1 is the best past champion.")
    MlflowClient().delete_model_version(on_server, "2")
    _, decision = compete(weak)
    assert (decision.outcome, decision.compared_with) == ("rejected", 1)
