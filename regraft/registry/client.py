"""One registered model in MLflow: reading it, and changing it under its lock."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from regraft.errors import InputError, TransientError
from regraft.records import Record
from regraft.registry.versions import CHALLENGER, CHAMPION, ERASED_TAG, Action, Event, Hold, RegistryState, Version
from regraft.system.environment import overridden
from regraft.system.lease import LEASE_SECONDS, Lease, hold_lease
from regraft.tracking.logged_models import link_version
from regraft.tracking.records import StoredText, quoting_tags
from regraft.tracking.store import explained, open_client
from regraft.tracking.tags import own_tags, spellings, stored_key

FORMAT_VERSION = 2
_FORMAT, _MODEL, _CONTENT, _EVENT = "regraft.format", "regraft.run", "regraft.content", "regraft.event."
_BEAT, _BEST, _LOCK = "beat_version", "regraft.best", "regraft.lock."
_HOLD, _ACCEPTED, _LOGGED_MODEL = "regraft.hold", "regraft.accepted", "regraft.logged_model"
_WRITE_SECONDS = int(LEASE_SECONDS / 2)
_LONGEST_REASON, _LONGEST_HOLD, _LONGEST_DESCRIPTION = 1000, 1500, 5000


class Entry(Record):
    """An uploaded model that is about to become a version."""

    source: str
    logged_model: str | None = None
    mlflow_run_id: str
    model: str | None
    content: str
    beat: int | None
    best: int | None = None
    lineage: dict[str, str]
    description: str


class Registry:
    def __init__(self, name: str) -> None:
        self.name, self._client = name, open_client()

    def read(self) -> RegistryState:
        """Empty only when MLflow itself says that it has no such model. Any other failure is an error."""
        with explained():
            try:
                model = self._client.get_registered_model(self.name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST" or self.name not in error.message:
                    raise
                return RegistryState()
            if model.name != self.name:
                raise MlflowException("its answer is not the registered model that was asked for")
            numbers = {alias: int(number) for alias, number in model.aliases.items()}
            versions = {int(found.version): _version(found) for found in self._all_versions()}
            for number in set(numbers.values()) - versions.keys():  # A search may lag behind a write.
                versions[number] = _version(self._client.get_model_version(self.name, str(number)))
        tags = own_tags(model.tags)
        hold, accepted = (Hold.parse(tags[tag], self.name) if tag in tags else None for tag in (_HOLD, _ACCEPTED))
        return RegistryState(
            versions=dict(sorted(versions.items())),
            aliases=numbers,
            rollbacks=_events(tags),
            last_hold=hold,
            last_accepted=accepted,
        )

    @contextmanager
    def locked(self) -> Iterator["Editor"]:
        with explained():
            try:
                self._client.create_registered_model(self.name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        # MLflow's client waits two minutes and then tries again, by when the lock would be another's.
        in_time = {"MLFLOW_HTTP_REQUEST_TIMEOUT": str(_WRITE_SECONDS), "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
        claims = _LockTags(self._client, self.name)
        with hold_lease(claims, f"the model {self.name}") as lease, overridden(os.environ, in_time), explained():
            yield Editor(self._client, self.name, self._read_twice(), lease)

    def mark_as_trained_on_erased_rows(self, number: int) -> None:
        with explained():
            self._client.set_model_version_tag(self.name, str(number), ERASED_TAG, f"{datetime.now(UTC):%Y-%m-%d}")

    def stored_texts(self) -> list[StoredText]:
        """Those that may quote the data."""
        client, name = self._client, self.name
        if not self.read().versions:
            return []
        with explained():
            texts = quoting_tags(
                name, client.get_registered_model(name).tags, partial(client.set_registered_model_tag, name)
            )
            for one in self._all_versions():
                title, describe = f"version {one.version}", partial(client.update_model_version, name, one.version)
                texts += quoting_tags(title, one.tags, partial(client.set_model_version_tag, name, one.version))
                texts.append(StoredText(f"the description of {title}", one.description or "", explained()(describe)))
        return texts

    def _read_twice(self) -> RegistryState:
        """The client's own retries are off, and a server may close an idle connection just as it is used."""
        with suppress(TransientError):
            return self.read()
        return self.read()

    def _all_versions(self) -> Iterator[ModelVersion]:
        token = None
        while True:
            page = self._client.search_model_versions(f"name = '{self.name}'", max_results=1000, page_token=token)
            yield from page
            if not (token := page.token):
                return


@dataclass(frozen=True)
class _LockTags:
    """Claims on a registered model. They are never renewed."""

    client: MlflowClient
    model: str

    @explained()
    def read(self) -> dict[str, str]:
        tags = self.client.get_registered_model(self.model).tags
        return {tag.removeprefix(_LOCK): value for tag, value in tags.items() if tag.startswith(_LOCK)}

    @explained()
    def write(self, name: str) -> None:
        self.client.set_registered_model_tag(self.model, _LOCK + name, "held")

    @explained()
    def delete(self, name: str) -> None:
        self.client.delete_registered_model_tag(self.model, _LOCK + name)


class Editor:
    """Makes one change. The alias is written before its event, so the history never tells what did not happen."""

    def __init__(self, client: MlflowClient, name: str, state: RegistryState, lease: Lease) -> None:
        self._client, self._name, self._lease = client, name, lease
        self.state = state
        """As read under the lock."""

    def register(self, entry: Entry) -> int:
        """The version with this content, which is created unless an interrupted attempt left it."""
        own = {_FORMAT: FORMAT_VERSION, _MODEL: entry.model, _CONTENT: entry.content, _BEAT: entry.beat or "none"}
        own |= {_BEST: entry.best, _LOGGED_MODEL: entry.logged_model}
        tags = entry.lineage | {stored_key(key): str(value) for key, value in own.items() if value}
        description = entry.description[:_LONGEST_DESCRIPTION]
        self._require_time_left()
        if left := self.state.with_content(entry.content):
            self._client.set_model_version_tag(self._name, str(left.number), _BEAT, tags[_BEAT])
            if left.best != entry.best:
                self._client.set_model_version_tag(
                    self._name, str(left.number), stored_key(_BEST), str(entry.best or "none")
                )
            self._client.update_model_version(self._name, str(left.number), description)
            return left.number
        created = self._client.create_model_version(
            self._name, entry.source, entry.mlflow_run_id, tags, description=description, model_id=entry.logged_model
        )
        if entry.logged_model:
            link_version(entry.logged_model, self._name, int(created.version))
        return int(created.version)

    def appoint(self, number: int, action: Action, reason: str, held: bool = False) -> None:
        alias = CHALLENGER if action == "challenger" else CHAMPION
        self._require_time_left()
        self._client.set_registered_model_alias(self._name, alias, str(number))
        self.record(number, action, self.state.aliases.get(alias), reason, held)
        if alias == CHAMPION:
            self.release(winner=number)
            self._set_tag(_ACCEPTED, None, self.state.last_accepted)

    def hold(self, hold: Hold) -> None:
        """An earlier held night's challenger makes way, so that accepting this night cannot promote it."""
        self._require_time_left()
        self._set_tag(_HOLD, hold, self.state.last_hold)
        challenger = self.state.holder_of(CHALLENGER)
        if challenger and challenger.was_only_held and challenger.model != hold.run:
            self._client.delete_registered_model_alias(self._name, CHALLENGER)

    def release(self, winner: int | None = None) -> None:
        """Ends a hold. Its challenger is one no longer, and nor is a `winner` that has become the champion."""
        challenger = self.state.holder_of(CHALLENGER)
        if challenger and (challenger.was_only_held or challenger.number == winner):
            self._client.delete_registered_model_alias(self._name, CHALLENGER)
        self._set_tag(_HOLD, None, self.state.last_hold)

    def accept(self, hold: Hold) -> None:
        self._require_time_left()
        self._set_tag(_ACCEPTED, hold, self.state.last_accepted)
        self.release()

    def _set_tag(self, tag: str, hold: Hold | None, present: Hold | None) -> None:
        if hold:
            shortened = hold.model_copy(update={"reason": hold.reason[:_LONGEST_HOLD]})
            self._client.set_registered_model_tag(self._name, stored_key(tag), shortened.model_dump_json())
        elif present:
            for key in spellings(tag, self._client.get_registered_model(self._name).tags):
                self._client.delete_registered_model_tag(self._name, key)

    def _require_time_left(self) -> None:
        """Called before a write. The other half of the lease is for that write to arrive."""
        if self._lease.is_half_spent:
            raise TransientError("MLflow answers too slowly to change the champion safely. Run the command again.")

    def record(self, number: int, action: Action, replaced: int | None, reason: str, held: bool = False) -> None:
        gone = self.state.versions.get(replaced or 0)
        event = Event(
            number=max((event.number for event in self.state.history), default=0) + 1,
            time=datetime.now(UTC).replace(microsecond=0),
            action=action,
            version=number,
            replaced=replaced,
            replaced_model=gone.model if gone else None,
            reason=reason[:_LONGEST_REASON],
            held=held,
        )
        self._client.set_model_version_tag(
            self._name, str(number), stored_key(f"{_EVENT}{event.number}"), event.model_dump_json()
        )
        for rollback in (one for one in [*self.state.history, event] if one.action == "rolled back"):
            if rollback not in self.state.rollbacks:
                self._client.set_registered_model_tag(
                    self._name, stored_key(f"{_EVENT}{rollback.number}"), rollback.model_dump_json()
                )


def versions_stored_in(folder_name: str) -> list[str]:
    """The titles of versions, of any model, whose source is in a folder of this name."""
    with explained():
        found = open_client().search_model_versions(f"source_path LIKE '%/{folder_name}%'", max_results=10)
    return [f"version {version.version} of {version.name}" for version in found]


def _version(found: ModelVersion) -> Version:
    tags = own_tags(found.tags)
    if int(tags.get(_FORMAT, FORMAT_VERSION)) > FORMAT_VERSION:
        raise InputError(f"Version {found.version} of {found.name} was registered by a newer regraft. Upgrade it.")
    return Version(
        name=found.name,
        number=int(found.version),
        source=found.source or "",
        created=found.creation_timestamp,
        model=tags.get(_MODEL),
        content=tags.get(_CONTENT),
        beat=int(tags[_BEAT]) if tags.get(_BEAT, "").isdecimal() else None,
        best=int(tags[_BEST]) if tags.get(_BEST, "").isdecimal() else None,
        mlflow_run_id=found.run_id or None,
        logged_model=tags.get(_LOGGED_MODEL),
        lineage={key: value for key, value in tags.items() if not key.startswith(("regraft.", "mlflow."))},
        events=_events(tags),
    )


def _events(tags: dict[str, str]) -> list[Event]:
    return [Event.model_validate_json(value) for key, value in tags.items() if key.startswith(_EVENT)]
