"""This process's environment variables, imports and garbage collector.

`python -m regraft.system.environment MODULE [ARGUMENT...]` runs the module with a slower collector. At its default
pace, the collector takes a third of the time of importing the large libraries.
"""

import atexit
import gc
import os
import runpy
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any
from urllib.request import getproxies_environment

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def overridden(mapping: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    """Such as `os.environ`. Afterwards it is as before, whatever else has changed it inside."""
    before = dict(mapping)
    mapping.update(values)
    try:
        yield
    finally:
        for key in mapping.keys() - before.keys():
            del mapping[key]
        mapping.update(before)


@contextmanager
def hidden_module(name: str) -> Iterator[None]:
    """Inside, it seems not to be installed, unless it has been imported already."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault(name, None)
    try:
        yield
    finally:
        if modules[name] is None:
            del modules[name]


def bypass_proxy_for_loopback() -> None:
    """A proxy cannot reach this machine's loopback, where the embedded Prefect listens."""
    proxies = getproxies_environment()
    if proxies.keys() & {"http", "https", "all"} and proxies.get("no") != "*":
        hosts = dict.fromkeys([*filter(None, proxies.get("no", "").split(",")), "127.0.0.1", "localhost"])
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(hosts)


def collect_seldom() -> None:
    """Only for a process without tensors, of which a few in a cycle can hold much memory."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # spares the last collection


if __name__ == "__main__":
    collect_seldom()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
