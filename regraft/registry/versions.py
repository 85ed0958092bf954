"""What the registry knows of one model: its versions and their files, its aliases, and its history."""

import platform
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Literal

import yaml

from regraft.evaluation.results import UsualScores
from regraft.records import Record, StoredRecord

WEIGHTS, TOKENIZER, MLMODEL = "model", "components/tokenizer", "MLmodel"
"""In a version's folder."""
CHAMPION, CHALLENGER = "champion", "challenger"
ERASED_TAG = "trained_on_erased_rows"
Action = Literal["promoted", "promoted by hand", "challenger", "rolled back"]


class Event(Record):
    number: int
    """Events are ordered by this, since the clocks of two machines may disagree."""
    time: datetime
    action: Action
    version: int
    replaced: int | None
    replaced_model: str | None = None
    """Kept here so that a rollback holds even if the version that it took out is deleted."""
    reason: str = ""
    held: bool = False
    """Whether it became the challenger because its night was held."""


class Hold(StoredRecord):
    """A night whose data waits for a person, or which a person has accepted."""

    run: str
    mlflow_run_id: str
    time: datetime
    reason: str
    scores: UsualScores
    """Of the champion that stays, on that night."""


class Version(Record):
    name: str
    number: int
    source: str
    created: int
    model: str | None
    """The run that trained it, if regraft did."""
    content: str | None
    beat: int | None
    best: int | None = None
    """The past champion that was still better when this one passed the gate."""
    mlflow_run_id: str | None
    logged_model: str | None = None
    """The id of the one that holds its files. In format 1, its run does."""
    lineage: dict[str, str]
    events: list[Event]

    @property
    def identity(self) -> object:
        """For digests. Not every version has its content on record."""
        return self.content or [self.name, self.number, self.created]

    @property
    def title(self) -> str:
        return f"version {self.number}"

    @property
    def has_learnt_erased_rows(self) -> bool:
        return ERASED_TAG in self.lineage

    @property
    def was_only_held(self) -> bool:
        """Then nothing is settled about it, and it may face the gate again."""
        return bool(self.events) and all(event.held for event in self.events)

    @property
    def first_rival(self) -> int | None:
        """The version that it beat, or else the one that it replaced by hand."""
        by_hand = (event.replaced for event in self.events if event.action == "promoted by hand")
        return self.beat or next(by_hand, None)


class RegistryState(Record):
    """The registry at one moment."""

    versions: dict[int, Version] = {}
    aliases: dict[str, int] = {}
    rollbacks: list[Event] = []
    """Copies that outlast their versions."""
    last_hold: Hold | None = None
    last_accepted: Hold | None = None

    @property
    def champion(self) -> Version | None:
        return self.holder_of(CHAMPION)

    @property
    def incumbent(self) -> Version | None:
        """The one to beat: the champion or, if that has been deleted, the last one that survives."""
        return self.champion or self.predecessor()

    @property
    def hold(self) -> Hold | None:
        return self._if_current(self.last_hold)

    @property
    def accepted(self) -> Hold | None:
        return self._if_current(self.last_accepted)

    def _if_current(self, hold: Hold | None) -> Hold | None:
        """Moving the alias in MLflow itself does not clear these."""
        return hold if hold and (incumbent := self.incumbent) and hold.scores.version == incumbent.number else None

    def holder_of(self, alias: str) -> Version | None:
        return self.versions[self.aliases[alias]] if alias in self.aliases else None

    @property
    def history(self) -> list[Event]:
        events = {*self.rollbacks, *(event for version in self.versions.values() for event in version.events)}
        return sorted(events, key=lambda event: (event.number, event.time))

    @property
    def last_change(self) -> Event | None:
        """Of champion."""
        return next((event for event in reversed(self.history) if event.action != "challenger"), None)

    def best_past_champion(self) -> Version | None:
        """None if that is the champion itself. A model that was put in by hand has not shown that it is better."""
        best: int | None = None
        for event in (event for event in self.history if event.action != "challenger"):
            version = self.versions.get(event.version)
            is_approved = version and any(one.action == "challenger" for one in version.events)
            if best is None or event.action != "promoted by hand" or is_approved:
                best = (version and version.best) or event.version
        found = self.versions.get(best or 0)
        return found if found and found != self.incumbent and not self.is_withdrawn(found) else None

    def with_content(self, content: str) -> Version | None:
        return next((version for version in self.versions.values() if version.content == content), None)

    def registered_version(self, model: str, content: str) -> Version | None:
        """The version that this model already is. One that a kill left without its alias does not count."""
        known = {*self.aliases.values(), *(n for event in self.history for n in (event.version, event.replaced))}
        same = [v for v in self.versions.values() if v.number in known and (v.model == model or v.content == content)]
        return max(same, key=lambda version: (version == self.champion, version.number), default=None)

    def was_rolled_back(self, model: str | None) -> bool:
        return bool(model) and any(one.action == "rolled back" and one.replaced_model == model for one in self.history)

    def is_withdrawn(self, version: Version) -> bool:
        """Whether the last that happened to it is that a rollback took it out."""
        own = [event for event in self.history if version.number in (event.version, event.replaced)]
        taken_out = own and own[-1].action == "rolled back" and own[-1].replaced == version.number
        return bool(taken_out) and version != self.champion

    def continuable(self, number: int, created: int) -> Version | None:
        """That very version, unless it is deleted or rolled back or has learnt rows that are now erased."""
        version = self.versions.get(number)
        if not version or version.created != created or self.is_withdrawn(version) or version.has_learnt_erased_rows:
            return None
        return version

    def status_of(self, version: Version) -> str:
        """Words that follow the version's title in a sentence."""
        if version == self.champion:
            return "the champion"
        if version == self.holder_of(CHALLENGER):
            return "which waits for approval"
        return "which was rolled back" if self.is_withdrawn(version) else "which is not in service"

    def predecessor(self) -> Version | None:
        """Champions form a stack, so that one rollback after another goes further back."""
        stack: list[int | None] = []
        for event in self.history:
            if event.action == "rolled back":
                stack = stack[: _last_place(stack, event.version)]
            elif event.action == "challenger":
                continue
            elif event.replaced not in stack[-1:]:  # The alias was moved in MLflow itself.
                stack.append(event.replaced)
            stack.append(event.version)
        earlier = (self.versions.get(number or 0) for number in reversed(stack) if number != self.aliases.get(CHAMPION))
        return next(filter(None, earlier), None)


def _last_place(stack: list[int | None], version: int) -> int:
    return max((place for place, number in enumerate(stack) if number == version), default=0)


def write_environment(out: Path, *more_packages: str) -> None:
    """The packages that MLflow installs to serve a model."""
    pins = (f"{name}=={installed_version(name)}\n" for name in ("mlflow", "transformers", "torch", *more_packages))
    out.mkdir(parents=True, exist_ok=True)
    (out / "requirements.txt").write_text("".join(pins))
    environment = {"python": platform.python_version(), "dependencies": ["-r requirements.txt"]}
    (out / "python_env.yaml").write_text(yaml.safe_dump(environment | {"build_dependencies": ["pip"]}))


def installed_version(package: str) -> str:
    return metadata.version(package).partition("+")[0]
