"""The start-up check for images: a path must give the logits of the model's own pass on its processor's output."""

import torch

from regraft.data.tokenize import EMPTY
from regraft.errors import RegraftError
from regraft.forward.paths import ModelPath, PlainPath
from regraft.forward.startup_check import TOLERANCES, explained, logit_gap
from regraft.images.files import encoded, hold
from regraft.images.inputs import image_inputs_of
from regraft.images.trial import own_logits, trial_image, trial_prompts
from regraft.models.loading import Model

_COMPARED = 4


def require_own_image_logits(model: Model) -> None:
    """There is no other path to fall back to."""
    if problem := image_fallback_reason(PlainPath(model)):
        raise RegraftError(
            f"regraft cannot give images to this model as transformers does: {problem}. "
            "Install the version of transformers that constraints.txt names, or choose another model."
        )


def image_fallback_reason(path: ModelPath) -> str | None:
    return explained(lambda: _compare(path))


@torch.no_grad()
def _compare(path: ModelPath) -> str | None:
    if not (inputs := image_inputs_of(path.model)):
        return None
    processor, image = inputs.processor, trial_image()
    held, prompts = hold(encoded(image, "PNG")), trial_prompts(processor)
    own = [processor.own_inputs(prompt, [image]) for prompt in prompts]
    rows = [processor.token_ids(prompt, [held.key], processor.encode) for prompt in prompts]
    if [[processor.token_id if token < 0 else token for token in row] for row in rows] != [
        one["input_ids"][0].tolist() for one in own
    ]:
        return "its processor writes other tokens around an image"
    with inputs.encoder.on_trial():
        expected = torch.cat([own_logits(path.model, one, _COMPARED + 1)[:-1] for one in own])
        with path.in_use():
            actual = path.label_logits([EMPTY.followed_by(row[:-_COMPARED], row[-_COMPARED:]) for row in rows])
    gap = logit_gap(actual, expected)
    return None if gap <= TOLERANCES[path.model.dtype] else f"with an image its logits are off by {gap:.2%}"
