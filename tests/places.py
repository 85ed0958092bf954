"""Where the checkout is, for tests that read its files or start its code in a child."""

import os
from pathlib import Path

TESTS = Path(__file__).parent
ROOT = TESTS.parent


def importing(test_file):
    """The environment in which a child can import that test module, and the tests' helpers."""
    folders = [str(Path(test_file).parent), str(TESTS), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
