"""Frees disk: the large files of old runs, and cache entries. Results, reports and adapters always stay."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from regraft.config import Config
from regraft.errors import InputError, RegraftError
from regraft.models.metadata import read_metadata
from regraft.registry.client import Registry, versions_stored_in
from regraft.runs.folder import RunFolder
from regraft.runs.mirror import MirroredRun
from regraft.system import folders
from regraft.system.folders import home, if_cache_is_idle
from regraft.system.lease import may_be_held
from regraft.system.remote_storage import Remote
from regraft.system.silence import limiting_silence, watched
from regraft.tracking import is_blank

log = logging.getLogger(__name__)

CACHE_DAYS = 7

_RUN_NAME = re.compile(r"(?P<name>\w[\w.-]*)-[0-9a-f]{12}")


@dataclass
class Cleanup:
    """Deletes, or with `for_real` false only lists what it would."""

    for_real: bool
    freed: dict[Path, int] = field(default_factory=dict)
    """Bytes, by path."""
    spared: dict[Path, str] = field(default_factory=dict)
    """The reason, by path."""

    def trim_runs(self, runs: list[RunFolder], name: str) -> None:
        needs = _Needs(name)
        for run in filter(_large_files, runs):
            with folders.if_free(run.root) as is_free:
                if reason := needs.reason_to_keep(run) if is_free else "it is running":
                    self.spared[run.root] = reason
                else:
                    self._trim(run)

    def clear_cache(self, unused_for_days: float) -> None:
        with if_cache_is_idle() as is_idle:
            if not is_idle:
                self.spared[home("cache")] = "another command is using it"
                return
            deadline = time.time() - unused_for_days * 24 * 3600
            for entry in sorted(home("cache").glob("*/*")):
                if entry.lstat().st_mtime <= deadline:
                    self._remove(entry)

    def _trim(self, run: RunFolder) -> None:
        for path in _large_files(run):
            if self.for_real:
                run.trimmed.touch()
            self._remove(path)

    def _remove(self, path: Path) -> None:
        is_folder = path.is_dir() and not path.is_symlink()
        if size := sum(file.lstat().st_size for file in (path.rglob("*") if is_folder else [path])):
            self.freed[path] = size
        if self.for_real:
            folders.discard(path) if is_folder else path.unlink(missing_ok=True)


class _Needs:
    """What the registry and other runs still need. An unreachable registry is an error, so nothing is deleted."""

    def __init__(self, name: str) -> None:
        self._name = name

    def reason_to_keep(self, run: RunFolder) -> str | None:
        if any(base.is_relative_to(run.root) for base in self._bases):
            return "a run has it as its base"
        if is_blank():
            return None
        # regraft uploads a copy of each version, but a person may register a folder in place, under any name.
        in_place = (f"it holds the files of {title}" for title in versions_stored_in(run.root.name))
        return self._in_service.get(run.root.name) or next(in_place, None)

    @cached_property
    def _bases(self) -> list[Path]:
        return list(_bases_in_use())

    @cached_property
    def _in_service(self) -> dict[str | None, str]:
        state = Registry(self._name).read()
        previous = state.predecessor()
        aliased = {state.versions[number].model: f"it is the {alias}" for alias, number in state.aliases.items()}
        return ({previous.model: "a rollback would go back to it"} if previous else {}) | aliased


def apply_retention(config: Config) -> None:
    """After a flow run, also a failed one. What fails here leaves more on the disk, and changes no run's outcome."""
    cleanup = Cleanup(for_real=True)
    try:
        if config.keep_runs != "all":
            cleanup.trim_runs(_runs_by_name()[config.name][config.keep_runs :], config.name)
            cleanup.clear_cache(CACHE_DAYS)
            if config.storage:
                with limiting_silence(config.train.stall_minutes), watched("Thinning out storage"):
                    _thin_out_storage(Remote.open(config.storage, "storage"), config.name, config.keep_runs)
    except (RegraftError, OSError) as error:
        log.warning("Old runs' files were not all deleted: %s", error)
    if cleanup.freed:
        log.info("Freed %.2f GB of old runs' large files and unused cache.", sum(cleanup.freed.values()) / 1e9)


def collect_garbage(for_real: bool) -> Cleanup:
    """As retention with no run kept and no day's grace. A name's latest run is spared if it can still be resumed."""
    cleanup = Cleanup(for_real)
    for name, (latest, *older) in _runs_by_name().items():
        if latest.result.is_file():
            older.insert(0, latest)
        elif _large_files(latest):
            cleanup.spared[latest.root] = "it is running or can be resumed"
        cleanup.trim_runs(older, name)
    cleanup.clear_cache(unused_for_days=0)
    return cleanup


def _runs_by_name() -> dict[str, list[RunFolder]]:
    """The one opened last comes first."""
    runs = [RunFolder(root=path.parent) for path in home("runs").glob("*/config.yaml") if not path.parent.is_symlink()]
    by_name = defaultdict(list)
    for run in sorted(runs, key=lambda run: -run.config.stat().st_mtime_ns):
        if match := _RUN_NAME.fullmatch(run.root.name):
            by_name[match["name"]].append(run)
    return by_name


def _large_files(run: RunFolder) -> list[Path]:
    leftovers = [path for path in run.root.glob(".*") if path.suffix in (".partial", ".discarded", ".sending")]
    return [path for path in (run.merged, run.checkpoints, run.initial_adapter, *leftovers) if path.exists()]


def _bases_in_use() -> Iterator[Path]:
    for root in home("runs").iterdir():
        run = RunFolder(root=root)
        with suppress(InputError):
            if (
                metadata := read_metadata(run.adapter) or read_metadata(run.initial_adapter)
            ) and not metadata.base.on_hub:
                yield Path(metadata.base.source)


def _thin_out_storage(storage: Remote, name: str, keep: int) -> None:
    matches = ((_RUN_NAME.fullmatch(child.name), MirroredRun(child)) for child in storage.children())
    opened = [(run.opened.read(), run) for match, run in matches if match and match["name"] == name]
    ours = sorted(((float(stamp), run) for stamp, run in opened if stamp), key=lambda pair: -pair[0])
    for _, run in ours[keep:]:
        if not may_be_held(run.lock):
            run.root.delete()
