"""What the server does when loading goes wrong. A stand-in for the model's process fails on demand."""

import asyncio
from types import SimpleNamespace

import pytest

from regraft.errors import OutOfMemoryError, RegraftError, TransientError
from regraft.serving import following
from regraft.serving.following import Follower, UnavailableError


@pytest.fixture
def machine(monkeypatch):
    """It holds `room` models, but a guess made ahead believes `guess`."""
    machine = SimpleNamespace(room=2, guess=True, broken=set(), running=[], aliases={"champion": "1"})

    class Hosted:
        users, failure, is_alive = 0, None, True

        def __init__(self, servable):
            self.servable = servable

        def start(self, check, seconds):
            if self.servable.label in machine.broken:
                raise RegraftError("Its files are gone. Restore them.")
            if len(machine.running) >= machine.room:
                raise OutOfMemoryError("Out of memory. Add some.")
            machine.running.append(self)

        def stop(self):
            machine.running = [one for one in machine.running if one is not self]

        def has_room_for(self, job):
            return machine.guess

    def looking_up(alias):
        def look_up():
            label = machine.aliases.get(alias)
            servable = SimpleNamespace(label=label, job=None)
            return label and SimpleNamespace(identity=label, label=label, prepare=lambda: servable)

        return look_up

    monkeypatch.setattr(following, "Hosted", Hosted)
    machine.leader = Follower(looking_up("champion"), 1)
    machine.shadow = machine.leader.shadow = Follower(looking_up("challenger"), 1, beside=machine.leader)
    machine.labels = lambda: [one.servable.label for one in machine.running]
    return machine


def answering(follower):
    async def ask():
        async with follower.model() as hosted:
            return hosted.servable.label

    return asyncio.run(ask())


def test_a_version_that_runs_out_of_memory_takes_the_place_of_the_old_one_and_its_shadow(machine):
    machine.aliases["challenger"] = "2"
    machine.leader.look(), machine.shadow.look()
    assert machine.labels() == ["1", "2"]
    machine.aliases["champion"] = "3"
    machine.leader.look()
    assert (machine.labels(), answering(machine.leader), machine.leader.problems) == (["3"], "3", {})
    with pytest.raises(UnavailableError):
        answering(machine.shadow)


def test_a_first_version_that_does_not_fit_ends_the_server_and_a_shadow_does_not(machine):
    machine.room = 0
    with pytest.raises(OutOfMemoryError):
        machine.leader.look()
    machine.room, machine.guess, machine.aliases["challenger"] = 1, False, "2"
    machine.leader.look(), machine.shadow.look()
    assert (machine.labels(), "does not fit in memory beside" in machine.shadow.problems["version"]) == (["1"], True)


def test_a_dead_process_that_cannot_start_again_is_reported_until_it_can(machine):
    machine.leader.look()
    machine.leader.current.is_alive, machine.broken = False, {"1"}
    machine.leader.look()
    assert (machine.labels(), "Its files are gone" in machine.leader.problems["version"]) == ([], True)
    with pytest.raises(UnavailableError):
        answering(machine.leader)
    machine.broken = set()
    machine.leader.look()
    assert (answering(machine.leader), machine.leader.problems) == ("1", {})


def test_a_version_goes_into_service_although_mlflow_fails_while_it_loads(machine):
    replies = [machine.leader._look_up()]

    def once():
        if not replies:
            raise TransientError("MLflow is down. Start it.")
        return replies.pop()

    (follower := Follower(once, 1)).look()
    assert answering(follower) == "1"


def test_nothing_starts_once_the_server_is_stopping(machine):
    machine.leader.close()
    machine.leader.look()
    assert machine.labels() == []
