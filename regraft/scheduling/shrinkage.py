"""Stops a run whose export has lost so many rows that it is probably broken."""

from regraft.config import Config
from regraft.errors import InputError
from regraft.tracking.memory import Request, latest_answer


def require_whole_export(config: Config, request: Request) -> None:
    """Only a source that is named as before is compared: naming another one is a decision, not an accident."""
    if past := latest_answer(config.name, request, "train_source"):
        alike = [key for key, source in request.sources.items() if source == past.request.sources.get(key)]
        require_unshrunk(config, {key: request.row_counts[key] for key in alike}, past.request, past.run)


def require_unshrunk(config: Config, counts: dict[str, dict[int, int]], earlier: Request, run: str) -> None:
    for key, by_entry in counts.items():
        for entry, count in by_entry.items():
            before = earlier.row_counts.get(key, {}).get(entry, 0)
            if before - count > before * config.retrain.max_shrink:
                source = f"Source {entry + 1} of {key}" if len(by_entry) > 1 else key
                raise InputError(
                    f"{source} has {count:,} distinct rows, but had {before:,} in {run}, so the export may be broken. "
                    "Repair it. If it is right, run once with retrain.force: true, or raise retrain.max_shrink."
                )
