"""regraft's Prefect flows."""

from regraft.flows.retraining import retrain
from regraft.flows.searching import sweep, tune
from regraft.system.environment import bypass_proxy_for_loopback

__all__ = ["retrain", "sweep", "tune"]

bypass_proxy_for_loopback()
