"""DeepSpeed's JSON: regraft's own settings with the user's laid over them."""

import difflib
import logging
from collections.abc import Iterator
from typing import Any

from regraft.config.schema import TrainConfig
from regraft.config.spaces import refuse_lists
from regraft.errors import InputError, suggest
from regraft.training.plan import Plan

log = logging.getLogger(__name__)

# regraft does these jobs itself, the same way on every engine. The user's JSON may repeat a value, not change it.
_TAKEN_OVER = {
    "optimizer": "train.lr, train.betas, train.eps and train.weight_decay",
    "scheduler": "train.schedule and train.warmup_steps",
    "bf16": "train.precision",
    "bfloat16": "train.precision",
    "fp16": "train.precision",
    "amp": "train.precision",
    "torch_autocast": "train.precision",
    "gradient_clipping": "train.max_grad_norm",
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_tokens",
    "gradient_accumulation_steps": "train.micro_batch_tokens",
    "managed_gradient_accumulation": "train.micro_batch_tokens",
}


def deepspeed_config(train: TrainConfig, plan: Plan, ranks: int) -> dict[str, Any]:
    given = _without_auto(train.deepspeed or {})
    refuse_lists(given)
    _refuse_misspellings(given)
    _refuse_contradictions(given, plan)
    zero = given.get("zero_optimization", {})
    if not isinstance(zero, dict):
        raise InputError("train.deepspeed: zero_optimization must be a mapping, such as {stage: 2}.")
    return {
        "steps_per_print": 2**62,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own optimizers take a minute to compile
        **{key: value for key, value in given.items() if key not in _TAKEN_OVER},
        # The engine is handed one gradient a step, already summed over the micro-batches.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": plan.max_grad_norm,
        "zero_optimization": {**zero, "stage": _stage(train, zero, ranks)},
    }


def is_stage_open(train: TrainConfig) -> bool:
    return train.zero == "auto" and "stage" not in _without_auto(train.deepspeed or {}).get("zero_optimization", {})


def idle_offload(train: TrainConfig) -> str | None:
    """What is wrong, if the settings ask for an offload that their stage would ignore."""
    zero = _without_auto(train.deepspeed or {}).get("zero_optimization", {})
    (least, offload), stage = _least_stage(zero), zero.get("stage", train.zero)
    if isinstance(stage, int) and stage < least:
        return f"{offload} has no effect at ZeRO stage {stage}. It needs stage {least}."
    return None


def offloads(zero: dict[str, Any], offload: str) -> bool:
    return _device(zero, offload) != "none"


def _stage(train: TrainConfig, zero: dict[str, Any], ranks: int) -> int:
    least, _ = _least_stage(zero)
    automatic = max(least, 2 if ranks > 1 or least else 0)
    stage = zero.get("stage", automatic if train.zero == "auto" else train.zero)
    if train.zero not in ("auto", stage):
        raise InputError(f"train.zero is {train.zero}, but train.deepspeed asks for stage {stage}. Remove one.")
    if stage not in (0, 1, 2, 3):
        raise InputError(f"train.deepspeed: there is no ZeRO stage {stage}. Use 0, 1, 2 or 3.")
    if problem := idle_offload(train):
        log.warning("train.deepspeed: %s", problem)
    elif stage == 3:
        _require_nvme_paths(zero)
    return int(stage)


def _least_stage(zero: dict[str, Any]) -> tuple[int, str]:
    """Below it DeepSpeed would ignore the offload that is asked for, which is returned too."""
    if offloads(zero, "offload_param"):
        return 3, "offload_param"
    return {"none": 0, "nvme": 3}.get(_device(zero, "offload_optimizer"), 1), "offload_optimizer"


def _require_nvme_paths(zero: dict[str, Any]) -> None:
    for offload in ("offload_param", "offload_optimizer"):
        if _device(zero, offload) == "nvme" and not zero[offload].get("nvme_path"):
            raise InputError(f"train.deepspeed: {offload} to nvme has no nvme_path. Name a folder on a fast disk.")


def _device(zero: dict[str, Any], offload: str) -> str:
    return str(dict(_leaves(zero)).get(f"{offload}.device", "none"))


def _refuse_misspellings(given: dict[str, Any]) -> None:
    """DeepSpeed ignores a top-level key that it does not know."""
    known = ["zero_optimization", *_TAKEN_OVER]
    for key in given:
        if key not in known and difflib.get_close_matches(key, known, cutoff=0.85):
            raise InputError(f"train.deepspeed: unknown key '{key}'. {suggest(key, known)}")


def _refuse_contradictions(given: dict[str, Any], plan: Plan) -> None:
    agreeing: dict[str, list[Any]] = {
        "optimizer.type": ["AdamW", "adamw", "Adam", "adam"],
        "optimizer.params.lr": [plan.lr],
        "optimizer.params.betas": [list(plan.betas)],
        "optimizer.params.eps": [plan.eps],
        "optimizer.params.weight_decay": [plan.weight_decay],
        "bf16.enabled": [plan.precision == "bf16"],
        "bfloat16.enabled": [plan.precision == "bf16"],
        "fp16.enabled": [False],
        "amp.enabled": [False],
        "torch_autocast.enabled": [False],
        "gradient_clipping": [plan.max_grad_norm],
        "train_batch_size": [plan.batch_size],
    }
    for key, value in _leaves(given):
        section = key.partition(".")[0]
        is_idle = section in ("fp16", "amp", "torch_autocast") and key != f"{section}.enabled"
        if section in _TAKEN_OVER and not is_idle and value not in agreeing.get(key, []):
            raise InputError(
                f"train.deepspeed: {key} is {value!r}, but regraft takes that from {_TAKEN_OVER[section]}. "
                'Set it there, and remove it here or make it "auto".'
            )


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops "auto" and null, which leaves those keys to regraft or to DeepSpeed's defaults."""
    kept = {key: value for key, value in settings.items() if value not in ("auto", None)}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _leaves(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
