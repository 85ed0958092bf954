"""A config key that a later release adds renames nothing until it is set."""

import pytest
from pydantic import create_model

from regraft.runs import identity


@pytest.mark.parametrize("kind", identity._ALWAYS_HASHED, ids=lambda kind: kind.__name__)
def test_every_listed_field_exists(kind):
    assert set(identity._ALWAYS_HASHED[kind].split()) <= set(kind.model_fields)


def test_a_new_field_counts_only_when_it_differs_from_its_default(plan, monkeypatch):
    run = plan()
    for record in (run.plan, run.data.summary.prompt_format, run.config.gate, run.config.data):
        later = create_model("Later", __base__=type(record), added=(int, 3))
        monkeypatch.setitem(identity._ALWAYS_HASHED, later, identity._ALWAYS_HASHED[type(record)])
        assert identity.hashed(later(**dict(record))) == identity.hashed(record)
        assert identity.hashed(later(**dict(record), added=4)) == identity.hashed(record) | {"added": 4}
