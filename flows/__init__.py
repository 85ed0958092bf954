"""regraft's Prefect flows."""

from regraft.flows.retraining import retrain
from regraft.flows.searching import sweep, tune

__all__ = ["retrain", "sweep", "tune"]
