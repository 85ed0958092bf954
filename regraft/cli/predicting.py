"""`regraft predict`: a language model's answers, or an embedder's vectors."""

import json
from argparse import Namespace
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from regraft.cli.display import Verbatim
from regraft.errors import InputError
from regraft.evaluation import predicting
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.embedding.predicting import embed_to_file, embed_to_rows, plan_embedding
from regraft.promotion.locating import Loading, find_version, locate, of_version
from regraft.tracking.versions import Version

Shown = tuple[dict[str, Any], list[RenderableType]]


def predict_with(arguments: Namespace, loading: Loading) -> Shown:
    # The alias is read once, so the stamp is true even if the champion changes meanwhile.
    version = find_version(arguments.model) if arguments.model.startswith("models:") else None
    contestant = of_version(version, loading) if version else locate(arguments.model, loading)
    return _vectors(contestant, version, arguments) if contestant.is_embedder else _answers(contestant, arguments)


def _answers(contestant: Contestant, arguments: Namespace) -> Shown:
    if arguments.out or arguments.role or arguments.dimensions is not None:
        raise InputError(
            f"--out, --as and --dimensions are for embedders, and {contestant.title} is none. Remove them."
        )
    asked = predicting.read_questions(arguments.file) if arguments.file else [predicting.Asked(given=arguments.text)]
    found = predicting.predict(contestant, asked, arguments.max_new_tokens)
    rows = [prediction.model_dump() for prediction in found]
    return {"predictions": rows}, _lines(rows) if arguments.file else [Verbatim(found[0].prediction)]


def _vectors(contestant: Contestant, version: Version | None, arguments: Namespace) -> Shown:
    if arguments.dimensions == 0:
        raise InputError("--dimensions is 0, which leaves no vector. Raise it.")
    registered = (version.name, version.number) if version else None
    job = plan_embedding(contestant, registered, (arguments.text, arguments.file), arguments.role, arguments.dimensions)
    if arguments.out:
        written = embed_to_file(job, arguments.out)
        return written, [Text("Wrote {rows:,} {role} vectors of {model_version} to {out}.".format(**written))]
    rows = embed_to_rows(job)
    return {"predictions": rows, **job.stamp.model_dump()}, _lines(rows if arguments.file else [rows[0]["embedding"]])


def _lines(rows: list[Any]) -> list[RenderableType]:
    return [Verbatim(json.dumps(row, ensure_ascii=False)) for row in rows]
