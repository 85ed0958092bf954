"""The toy objective of docs/architecture.md is all that a new one takes, and nothing outside asks for a kind."""

import re
import sys
from pathlib import Path

import pytest

import regraft.objectives
from regraft.objectives.registry import OBJECTIVES, load_objective

from places import ROOT
from reference import assert_same_weights, forget_after, mean_loss, plain_training, weights_of
from tiny import COLOURS

GUIDE = (ROOT / "docs" / "architecture.md").read_text().partition("## Adding an objective")[2]
CODE, REGISTRY_LINE = re.findall(r"```python\n(.*?)```", GUIDE, re.S)[:2]


@pytest.fixture
def per_row(tmp_path, monkeypatch):
    """Its file is in the package, and its line in the registry."""
    (tmp_path / "added").mkdir()
    (tmp_path / "added" / "per_row.py").write_text(CODE)
    monkeypatch.setattr(regraft.objectives, "__path__", [*regraft.objectives.__path__, str(tmp_path / "added")])
    monkeypatch.setitem(OBJECTIVES, *re.fullmatch(r'\s*"(\w+)": "(.*)",\s*', REGISTRY_LINE).groups())
    yield
    load_objective.cache_clear()
    sys.modules.pop("regraft.objectives.per_row", None)


def mean_of_rows(model, rows):
    return sum(mean_loss(model, [row]) for row in rows) / len(rows)


def test_the_toy_objective_trains_resumes_merges_and_passes_the_gate(per_row, retrain, colours, plan, regraft):
    assert len(CODE.splitlines()) < 100
    settings = colours(task="per_row", train__save_every=30, train__eps=1e-4, train__micro_batch_tokens=40)
    run, result = plan(**settings), retrain(settings)
    assert (result["run_dir"], result["gate"]["outcome"]) == (str(run.folder.root), "promoted")
    assert run.name != plan(**settings | {"task": "completion"}).name
    assert result["merge"]["drift"] < result["merge"]["tolerance"] < result["merge"]["adapter_effect"]
    assert regraft("predict", "models:/tiny@champion", "item 300 a")["predictions"][0]["prediction"] == COLOURS[0]

    unbroken = weights_of(run.folder.adapter)
    assert_same_weights(unbroken, plain_training(run, loss_of=mean_of_rows)[0], tolerance=1e-3)
    with pytest.raises(AssertionError):
        assert_same_weights(unbroken, plain_training(run)[0], tolerance=1e-3)
    forget_after(run, 30)
    assert retrain(settings)["train"]["resumed_from_step"] == 30
    assert_same_weights(weights_of(run.folder.adapter), unbroken, tolerance=0)


ASKS_FOR_A_KIND = re.compile(
    r"""\.embedding\b|\btask (==|!=|in|not in) [(\[]?"|"embedding"\s*[)=:]|headless"""
    r"|isinstance\([^)]*(Objective|Store)"
    r"|objective(\.\w+)? (==|!=|is) (?!None)|type\(\w*\.?objective\) "
)
# These declare a config section or a stored format, or lay out a language model's own rows.
DECLARING = ("config/schema/", "models/metadata.py", "data/formats.py", "data/tokenize.py", "inference/prediction.py")
OPENAIS_FIELD = '"index": index, "embedding":'


def test_nothing_outside_the_objectives_asks_for_a_kind():
    package = Path(regraft.__file__).parent
    files = [*package.rglob("*.py"), *package.rglob("*.jinja"), *ROOT.glob("flows/*.py"), *ROOT.glob("tasks/*.py")]
    found = [
        f"{path.name}: {line.strip()}"
        for path in files
        if not any(part in str(path) for part in ("/objectives/", *DECLARING))
        for line in path.read_text().splitlines()
        if ASKS_FOR_A_KIND.search(line.replace(OPENAIS_FIELD, "")) and not line.startswith("from regraft.config.schema")
    ]
    assert found == []
