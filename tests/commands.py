"""Real `regraft run` commands, and what they leave in the registry."""

import json
import os
import re
import subprocess
import sys
import time
import uuid
from itertools import islice
from pathlib import Path

import psutil

from regraft.registry.client import Registry
from regraft.system import folders
from regraft.tracking.store import is_blank

from servers import has_ended, kill_all, paused, wait_until

REGRAFT = [sys.executable, "-m", "regraft"]
START_UP, SHUT_DOWN = "start-up", "shut-down"
_STAGE_ENDS = re.compile(r"Beginning flow run|Task run '([\w ]+)' - Finished in state Completed")


def task_named(title):
    """Its name in result.json."""
    from regraft.tasks import inputs, model, records

    tasks = (
        one for module in (inputs, model, records) for one in vars(module).values() if hasattr(one, "task_run_name")
    )
    return next((one.name for one in tasks if one.task_run_name == title), title.lower().replace(" ", "_"))


class Command:
    """`regraft run`, watched through Prefect's own log."""

    def __init__(self, config_file, overrides):
        flags = [f"--{key}={value}" for key, value in overrides.items()]
        environment = os.environ | {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO"}
        self._result = Path(f"result-{uuid.uuid4().hex}.json")
        with self._result.open("w") as out:
            command = [*REGRAFT, "run", config_file, *flags, "--json"]
            self.process = psutil.Popen(command, env=environment, stdout=out, stderr=subprocess.PIPE, text=True)
        self.log = []

    def ended_stages(self):
        for line in self.process.stderr:
            self.log.append(line)
            if found := _STAGE_ENDS.search(line):
                yield task_named(found[1]) if found[1] else START_UP
        yield SHUT_DOWN

    def finish(self):
        """The result, and each stage's seconds."""
        seconds, began = {}, time.monotonic()
        try:
            for stage in self.ended_stages():
                seconds[stage], began = time.monotonic() - began, time.monotonic()
            assert self.process.wait() == 0, "".join(self.log)
        finally:
            kill_all(self.process)
        return json.loads(self._result.read_text()), seconds

    def failure(self):
        """Its exit status and its message."""
        list(self.ended_stages())
        return self.process.wait(), "".join(self.log).rpartition("Error: ")[2]

    def reach(self, stage):
        """Returns as that stage ends."""
        assert stage in self.ended_stages(), "".join(self.log)

    def paused(self):
        return paused(self.process)

    def kill_in(self, stage, share, seconds):
        """Only the flow's process is killed. Returns the stage that was hit, or None if the command ended first."""
        order, ended = list(seconds), self.ended_stages()
        passed = list(islice(ended, order.index(stage)))
        if SHUT_DOWN not in passed:
            time.sleep(share * seconds[stage])
        children = self.process.children(recursive=True)
        self.process.kill()
        status = self.process.wait()
        wait_until(lambda: all(map(has_ended, children)), seconds=30)
        passed += ended
        assert status <= 0, "".join(self.log)
        return order[len(passed) - 1] if status else None


def champion():
    """Its number, once its stored files have been checked."""
    if is_blank() or not (version := Registry("tiny").read().champion):
        return 0
    stored = Path(version.source.removeprefix("file://"), "model")
    assert (folders.find_damage(stored), folders.content_digest(stored)) == (None, version.content)
    return version.number
