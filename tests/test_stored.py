"""What a release has stored opens whole in every later one. tests/stored/write.py makes the archives."""

import json
import shutil
from pathlib import Path

import mlflow.db
import pytest
import torch
from prefect.client.orchestration import get_client
from prefect.flow_engine import run_flow
from prefect.flows import load_flow_from_entrypoint
from safetensors.torch import load_file

from regraft import flows, load_config
from regraft.data.turns import Turns
from regraft.runs.result import Result
from regraft.runs.resume import restore_resume_point
from regraft.runs.validation import RunInputs, validate
from regraft.system import folders
from regraft.tracking.requests import latest_decided_run

from pools import create_pool
from reference import assert_same_weights, forget_after, plain_training, state_of, weights_of
from servers import serve_hub, serve_models
from stored.archives import HERE, unpack
from stored.identities import identity_of
from tiny import chat, colour_rows, write_jsonl

ARCHIVES = sorted(HERE.glob("*-models.tar.xz"))
OF_THE_FIRST_RELEASE = pytest.mark.parametrize("archive", ARCHIVES[:1], ids=["0.1.0"])
IDENTITIES = {
    f"{file.name.partition('-')[0]} {name}": (
        file.with_name(file.name.replace("identities.json", "models.tar.xz")),
        one,
    )
    for file in sorted(HERE.glob("*-identities.json"))
    for name, one in json.loads(file.read_text()).items()
}
# Each model's champion and challenger, and what its history holds.
MODELS = {
    "chat": (1, None, ["promoted"]),
    "embedder": (1, None, ["promoted"]),
    "continued": (2, None, ["promoted", "promoted"]),
    "qlora": (1, None, ["promoted"]),
    "sets": (1, None, ["promoted"]),
    "challenger": (1, 2, ["promoted", "challenger"]),
    "by-hand": (2, None, ["promoted", "promoted by hand"]),
    "rollback": (1, None, ["promoted", "promoted", "rolled back"]),
    "mirror": (1, None, ["promoted"]),
    "deployment": (1, None, ["promoted"]),
}


def restore(archive, root):
    unpack(archive, root)
    # A later MLflow opens its own database only after this.
    mlflow.db.commands.main(["upgrade", f"sqlite:///{root}/home/mlflow.db"], standalone_mode=False)


@pytest.fixture
def stored(tmp_path, use_hub):
    """The result of a completion model's run, with its home and its base in place."""
    restore(HERE / "0.1.0.tar.xz", tmp_path)
    with serve_hub("org/tiny", tmp_path / "base") as url:
        use_hub(url)
        yield Result.load(next(tmp_path.glob("home/runs/*/result.json")))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition("-")[0])
def archive(request):
    return request.param


@pytest.fixture
def facts(archive, tmp_path, use_hub, config_file):
    """What the release printed of its models, which are put in place. They replace the small experiment's files."""
    restore(archive, tmp_path)
    with serve_models(tmp_path / "models") as url:
        use_hub(url)
        yield json.loads(Path("facts.json").read_text())


def as_stored(found, stored):
    """`found` without the keys that a later release has added."""
    if isinstance(found, dict) and isinstance(stored, dict):
        return {key: as_stored(value, stored[key]) for key, value in found.items() if key in stored}
    if isinstance(found, list) and isinstance(stored, list) and len(found) == len(stored):
        return list(map(as_stored, found, stored))
    return found


def test_the_checkpoint_resumes_to_the_stored_adapter_which_merges_to_the_stored_model(stored, train, regraft):
    assert list(map(folders.find_damage, (stored.adapter_dir, stored.merged_dir))) == [None, None]
    regraft("merge", stored.run_dir, "--out", "again")
    weights = [load_file(Path(folder, "model.safetensors")) for folder in ("again", stored.merged_dir)]
    assert_same_weights(*weights, tolerance=1e-5)

    run, adapter = validate(load_config("config.yaml")), weights_of(stored.adapter_dir)
    assert run.folder.root == stored.run_dir
    forget_after(run, 35)
    assert state_of(train(run)).resumed_from_step == 35
    assert_same_weights(weights_of(run.folder.adapter), adapter, tolerance=1e-4)


def test_the_registry_entry_is_the_champion_with_its_scores_and_nothing_is_new(stored, regraft):
    shutil.rmtree(stored.run_dir)
    status = regraft("status", "stored")
    assert (status["champion"]["run"], status["history"][0]["reason"]) == (stored.run_dir.name, stored.gate.reason)
    scores = regraft("evaluate", "models:/stored@champion", "config.yaml")["metrics"]["candidate"]
    assert scores == pytest.approx(
        {name: stored.metrics["candidate"][name] for name in ("loss", "exact_match")}, rel=1e-4
    )
    assert regraft("adapter", "inspect", "models:/stored@champion")["added_tokens"].keys() == {"item"}
    config = load_config("config.yaml")
    assert RunInputs(config).standing_result.gate.version == 1


def test_every_folder_is_intact_and_every_result_and_status_reads_as_it_did(facts, regraft):
    published = [manifest.parent for place in ("home", "storage") for manifest in Path(place).rglob(folders.MANIFEST)]
    assert [folder for folder in published if folders.find_damage(folder)] == []
    for name, result in facts["results"].items():
        assert Path("home/runs", name, "merged") in published
        assert as_stored(Result.load(Path("home/runs", name, "result.json")).model_dump(mode="json"), result) == result
    for name, (champion, challenger, actions) in MODELS.items():
        status = regraft("status", name)
        assert as_stored(status, facts["statuses"][name]) == facts["statuses"][name]
        assert (status["champion"]["version"], (status["challenger"] or {}).get("version")) == (champion, challenger)
        assert sorted(event["action"] for event in status["history"]) == sorted(actions)


@pytest.mark.parametrize("has_run_folders", [True, False], ids=["on the same disk", "on an empty one"])
def test_an_unchanged_night_is_skipped(facts, has_run_folders):
    if not has_run_folders:
        shutil.rmtree("home/runs")
    configs = {name: load_config(f"{name}.yaml") for name in MODELS}
    skips = {name: RunInputs(config).standing_result for name, config in configs.items()}
    versions = {name: skip and skip.skipped and skip.gate.version for name, skip in skips.items()}
    assert versions == dict.fromkeys(MODELS, 1) | {"continued": 2, "challenger": 2, "rollback": 2}
    assert "rolled back" in skips["rollback"].gate.reason


@OF_THE_FIRST_RELEASE
@pytest.mark.parametrize("has_a_new_row", [False, True])
def test_a_night_is_not_skipped_if_the_release_made_other_tokens_of_its_rows(facts, monkeypatch, has_a_new_row):
    config = load_config("chat.yaml", {"retrain.min_new_rows": 5})
    if has_a_new_row:
        with Path(config.data.train).open("a") as file:
            file.write(json.dumps(chat("A new question", "red")) + "\n")
        # New rows are counted only in the same file, and the archive was written in another folder.
        past = latest_decided_run("chat", request := RunInputs(config).request, "settings")
        past.model_copy(
            update={"request": past.request.model_copy(update={"sources": request.sources})}
        ).confirm_tokenization(1)
    with monkeypatch.context() as corrected:
        corrected.setattr(Turns, "_answer", lambda *given, own=Turns._answer: f"</think>{own(*given)}")
        assert RunInputs(config).standing_result is None
    shutil.rmtree("home/cache/tokens")  # A real correction raises TOKENIZATION, which is in its key.
    shutil.rmtree("home/cache/data")
    assert RunInputs(config).standing_result.skipped
    shutil.rmtree("home/cache/data")
    assert (RunInputs(config).standing_result.skipped, Path("home/cache/data").exists()) == (True, False)


@pytest.mark.parametrize("name", MODELS)
def test_a_new_candidate_is_compared_with_the_stored_champion(retrain, facts, name):
    """The champion comes from the registry, and scores as it did when it was a candidate."""
    shutil.rmtree("home/runs")
    champion = facts["statuses"][name]["champion"]
    result, earlier = flows.retrain([f"{name}.yaml"], {"train.max_steps": 2}), facts["results"][champion["run"]]
    assert (result["skipped"], result["gate"]["compared_with"]) == (False, champion["version"])
    assert result["metrics"]["champion"] == pytest.approx(earlier["metrics"]["candidate"], rel=1e-3)
    assert result["metrics"]["sets"].keys() == earlier["metrics"]["sets"].keys()
    for set_name, scores in result["metrics"]["sets"].items():
        assert scores["champion"] == pytest.approx(earlier["metrics"]["sets"][set_name]["candidate"], rel=1e-3)


@OF_THE_FIRST_RELEASE
def test_new_rows_are_counted_and_a_broken_export_is_noticed_although_the_release_kept_only_row_ids(retrain, facts):
    def review(rows):
        write_jsonl(Path("all.jsonl"), rows)
        return RunInputs(load_config("sets.yaml")).review

    grown = review(colour_rows(60))
    assert (grown.changes.counts(), grown.suspicions) == ({"added": 12, "removed": 0}, [])
    broken = review([row | {"label": "none"} if n % 10 < 7 else row for n, row in enumerate(colour_rows(96))])
    assert (broken.changes.counts(), "'none' dominates" in broken.suspicions[0]) == ({}, True)
    gate = flows.retrain(["sets.yaml"], {"train.max_steps": 2})["gate"]
    assert (gate["held"], gate["compared_with"]) == (True, 1)


@pytest.mark.parametrize("name", ["chat", "embedder", "continued", "qlora"])
def test_a_stored_adapter_merges_to_the_stored_model(facts, regraft, name):
    run = Path("home/runs", facts["statuses"][name]["champion"]["run"])
    regraft("merge", run, "--out", "again")
    again, stored = (load_file(folder / "model.safetensors") for folder in (Path("again"), run / "merged"))
    # The archive's 4-bit layers of width 32 were misread by bitsandbytes' AVX-512 kernel, and no other repeats that.
    if name == "qlora" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        misread = [key for key, weight in stored.items() if "_proj" in key and weight.shape[1] % 64]
        again, stored = ({key: own[key] for key in own if key not in misread} for own in (again, stored))
    torch.testing.assert_close(again, stored, atol=1e-5, rtol=0)


def test_a_stored_challenger_is_approved_and_a_promotion_by_hand_is_rolled_back(facts, regraft):
    regraft("promote", "models:/challenger@challenger")
    regraft("rollback", "by-hand")
    statuses = [regraft("status", name) for name in ("challenger", "by-hand")]
    assert [(status["champion"]["version"], status["challenger"]) for status in statuses] == [(2, None), (1, None)]


def test_a_run_that_was_cut_short_goes_on_from_the_mirror_on_an_empty_disk(retrain, facts):
    shutil.rmtree("home/runs")
    cut_short = facts["cut_short"]
    config = load_config("mirror.yaml", cut_short["overrides"])
    assert restore_resume_point(config, RunInputs(config).files, cut_short["flow_run"]).run == cut_short["run"]
    result, run = flows.retrain(["mirror.yaml"], cut_short["overrides"]), validate(config)
    assert (run.name, result["train"]["resumed_from_step"]) == (cut_short["run"], cut_short["step"])
    assert_same_weights(weights_of(run.folder.adapter), plain_training(run)[0], tolerance=1e-4)


def test_stored_deployments_run_and_deploying_again_doubles_nothing(retrain, facts, regraft, tmp_path):
    fields = ("entrypoint", "parameters", "parameter_openapi_schema", "job_variables")
    flow_names, name = {flow["id"]: flow["name"] for flow in facts["flows"]}, "deployment"
    with get_client(sync_client=True) as client:
        pool, identities, results = create_pool(client, tmp_path.name), {}, {}
        for stored in facts["deployments"]:
            flow, kind = load_flow_from_entrypoint(stored["entrypoint"]), flow_names[stored["flow_id"]]
            settings = {field: stored[field] for field in fields}
            identities[kind] = client.create_deployment(client.create_flow(flow), name, work_pool_name=pool, **settings)
            run = client.create_flow_run_from_deployment(identities[kind])
            results[kind] = run_flow(flow, run, run.parameters)
        assert (results["retrain"]["skipped"], results["retrain"]["gate"]["version"]) == (True, 1)
        assert [[trial["status"] for trial in results[kind]["trials"]] for kind in ("tune", "sweep")] == [
            ["ok"] * 2
        ] * 2
        assert regraft("deploy", "deployment.yaml", f"--pool={pool}")["id"] == str(identities["retrain"])
        ours = {one.name for one in client.read_automations() if one.name.startswith(f"regraft {name}")}
    assert ours == {automation["name"] for automation in facts["automations"]}


@pytest.mark.parametrize(("archive", "golden"), IDENTITIES.values(), ids=IDENTITIES)
def test_run_names_and_digests_are_those_of_the_release(facts, inline_jobs, golden):
    assert identity_of(golden["config"]) == golden["identity"]
