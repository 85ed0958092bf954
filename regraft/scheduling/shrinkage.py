"""Stops a run whose export has lost so many rows that it is probably broken."""

from regraft.errors import InputError
from regraft.tracking.memory import Request, latest_answer


def require_whole_export(name: str, request: Request, max_shrink: float) -> None:
    """Only a source that is named as before is compared: naming another one is a decision, not an accident."""
    if past := latest_answer(name, request, "train_source"):
        alike = [key for key, source in request.sources.items() if source == past.request.sources.get(key)]
        require_unshrunk({key: request.row_counts[key] for key in alike}, past.request, past.run, max_shrink)


def require_unshrunk(counts: dict[str, dict[int, int]], earlier: Request, run: str, max_shrink: float) -> None:
    for key, by_entry in counts.items():
        for entry, count in by_entry.items():
            before = earlier.row_counts.get(key, {}).get(entry, 0)
            if before - count > before * max_shrink:
                source = f"Source {entry + 1} of {key}" if len(by_entry) > 1 else key
                raise InputError(
                    f"{source} has {count:,} distinct rows, but had {before:,} in {run}, so the export may be broken. "
                    "Repair it. If it is right, run once with retrain.force: true, or raise retrain.max_shrink."
                )
