"""regraft's Prefect flows."""

from regraft.flows.retraining import retrain

__all__ = ["retrain"]
