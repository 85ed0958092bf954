"""What a GGUF export is asked for, what it finds, and the programs of llama.cpp that it may use."""

import os
import shutil
from pathlib import Path

from regraft.errors import InputError
from regraft.inference.eval_model import EvalModel
from regraft.records import Record, StoredRecord
from regraft.system.folders import user_path

OWN_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_0", "q4_0")
"""The gguf package writes these itself."""
_OTHER_TYPES = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_1", "q4_k_s", "q4_k_m", "q5_1", "q5_k_s", "q5_k_m", "q6_k")
CONVERTER, CHECKOUT = "convert_hf_to_gguf.py", "LLAMA_CPP_DIR"


class NotWritableError(Exception):
    """Its text says what regraft's own writer does not know."""


class GgufJob(Record):
    eval_model: EvalModel
    """Its folder has the chat template that a server is to apply."""
    file: Path
    type: str | None
    """None keeps the weights' own precision."""
    held_out: Path | None = None
    """The outcomes of its run."""
    scores: Path | None = None
    """Where to write them. With None, the file is not tried."""


class GgufScores(StoredRecord):
    rows: int = 0
    same_answers: int = 0
    model: dict[str, float] = {}
    file: dict[str, float] = {}


def valid_type(name: str) -> str:
    if name.lower() not in (*OWN_TYPES, *_OTHER_TYPES):
        raise InputError(f"--quantize {name} is unknown. Choose from: {', '.join([*OWN_TYPES, *_OTHER_TYPES])}.")
    if name.lower() not in OWN_TYPES and not shutil.which("llama-quantize"):
        raise InputError(f"--quantize {name} needs llama-quantize on the PATH. Install it, or use q8_0, q5_0 or q4_0.")
    return name.lower()


def find_converter() -> Path | None:
    folders = filter(None, [os.environ.get(CHECKOUT), *os.get_exec_path()])
    return next((path for folder in folders if (path := user_path(folder) / CONVERTER).is_file()), None)
