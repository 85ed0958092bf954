"""A made-up image with questions, on which a pass is compared with the model's own pass on its processor's output."""

import inspect
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from regraft.images.processors import ImageProcessor
from regraft.models.loading import Model, without_peft

_QUESTIONS = ("What is the total?", "What colour is it, and why?")


def trial_image() -> Image.Image:
    """It is wider than high and nowhere uniform, so that a mix-up of its tokens shows."""
    return Image.fromarray(np.random.RandomState(0).randint(0, 256, (6, 9, 3), np.uint8)).resize((192, 128))


def trial_prompts(processor: ImageProcessor) -> list[str]:
    return [f"See\n{processor.framed_placeholder}{question}" for question in _QUESTIONS]


def own_logits(model: Model, inputs: dict[str, Any], last: int) -> Tensor:
    """Of the last tokens of one row, from what `ImageProcessor.own_inputs` gives."""
    wanted = inspect.signature(without_peft(model).forward).parameters
    given = {name: one.to(model.device) for name, one in inputs.items() if name in wanted}
    given["pixel_values"] = given["pixel_values"].to(model.dtype)
    with torch.no_grad():
        logits: Tensor = model(**given, use_cache=False, logits_to_keep=last).logits[0, -last:]
    return logits.float().cpu()
