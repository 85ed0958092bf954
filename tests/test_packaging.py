import pkgutil
import re
import shutil
import subprocess
import sys
import zipfile

from places import ROOT


def test_the_wheel_holds_every_file_under_one_top_level_package(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    )
    expected = {
        str(path.relative_to(source) if folder == "regraft" else "regraft" / path.relative_to(source))
        for folder in ("regraft", "flows", "tasks", "configs")
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_every_module_and_function_that_is_named_in_a_string_exists():
    """mypy cannot see job targets, `-m` modules or template packages."""
    sources = [path for folder in ("regraft", "flows", "tasks") for path in (ROOT / folder).rglob("*.py")]
    packages = "|".join(path.name for path in (ROOT / "regraft").iterdir() if path.is_dir())
    pattern = rf"""["'`](?:python -m )?(regraft\.(?:{packages})(?:\.\w+)*(?::\w+)?)["' ]"""
    named = {name for path in sources for name in re.findall(pattern, path.read_text())} - {"regraft.search"}
    assert {"regraft.training.worker:train_worker", "regraft.system.job_file", "regraft.report"} <= named
    for name in named:
        assert pkgutil.resolve_name(name), name


def test_a_flow_and_the_objectives_import_no_torch():
    script = (
        "import sys, regraft.flows, regraft.objectives.registry as r; r.all_objectives(); print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
