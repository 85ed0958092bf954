"""The start-up check's exact tests, which hold in any precision, and the rows that it compares the paths on."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from regraft.data.tokenize import EMPTY, Example
from regraft.errors import first_line, is_out_of_memory
from regraft.forward.attention import AttentionLayout, UnpackableError
from regraft.forward.losses import Head
from regraft.forward.packing import Row, build_prefix_tree
from regraft.forward.packs import Pack, taking_packs
from regraft.forward.scores import Scoring
from regraft.images.marks import as_text_tokens
from regraft.models.loading import Model, token_outputs, without_peft

# bf16's rounding hides much, which is why the faults that are known have exact tests of their own.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.15, torch.float16: 0.03}
_LARGE_LOGIT = 64.0
_SHORT = 32


class TokenRow(Sized, Protocol):
    @property
    def input_ids(self) -> list[int]: ...


def rows_to_compare(longest: Row, other: Row) -> list[Example]:
    """The longest row, one that branches off it, and another. Only their ends are labelled, which bounds the logits."""
    longest, other = as_text_tokens(longest), as_text_tokens(other)  # Images have a check of their own.
    fork, short = min(len(longest) // 2, _SHORT), other[-_SHORT:]
    rows = longest, longest[:fork] + short[: len(longest) - fork], short
    return [EMPTY.followed_by(row[:start], row[start:]) for row in rows for start in [max(1, len(row) - _SHORT)]]


def logit_gap(actual: Tensor, expected: Tensor) -> float:
    """By spreads: an offset that a position's logits share changes nothing, and would make any gap look small."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    return float(((actual - expected).std(dim=-1).norm() / expected.std(dim=-1).norm()).nan_to_num(1))


def explained(test: Callable[[], str | None]) -> str | None:
    """The fallback reason that `test` finds. An architecture can refuse packs in any way, so an error is one too."""
    try:
        return test()
    except UnpackableError as error:
        return f"the model {error}"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"the model does not take packed rows ({first_line(error)})"


@torch.no_grad()
def changes_logits(model: Model, example: Example) -> bool:
    """Whether the model scales or caps them otherwise than `Head`. A large one is planted, to meet any cap."""
    head = model.get_output_embeddings()
    with head.register_forward_hook(lambda _, __, logits: torch.full_like(logits, _LARGE_LOGIT)):
        logits = model(input_ids=torch.tensor([example.input_ids[:2]], device=model.device), use_cache=False).logits
    expected = Head(model).finished(torch.full_like(logits, _LARGE_LOGIT))
    return not torch.allclose(logits, expected, rtol=2 * torch.finfo(model.dtype).eps)


def packing_fallback_reason(model: Model, examples: Sequence[TokenRow], bidirectional: bool = False) -> str | None:
    """Why this model needs the plain path for rows up to the longest of these, or None."""
    return explained(lambda: _probe(model, examples, bidirectional))


@dataclass(frozen=True)
class _Watched(AttentionLayout):
    inner: AttentionLayout
    reaches: set[int | None] = field(default_factory=set)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self.reaches.update([scoring.window, scoring.chunk])
        return self.inner.attend(query, key, value, scoring)


def _probe(model: Model, examples: Sequence[TokenRow], bidirectional: bool) -> str | None:
    tree = build_prefix_tree([example.input_ids[-8:] for example in examples[-2:]], share=False)
    pack = Pack.of(tree, model, bidirectional).to(model.device)
    watched = _Watched(pack.layout)
    if _rows_leak(model, replace(pack, layout=watched), second_start=tree.branches[0][1]) or not watched.reaches:
        return "packed rows would see each other in this model"
    config = model.config.get_text_config()
    for setting in ("sliding_window", "attention_chunk_size"):
        reach = getattr(config, setting, None)
        # ModernBERT's config does not count the token itself.
        if reach and reach < max(map(len, examples)) and not watched.reaches & {reach, reach + bidirectional}:
            return f"the model applies its {setting} by a mask of its own"
    return None


def _rows_leak(model: Model, pack: Pack, second_start: int) -> bool:
    """When rows are isolated, the second has a gradient of exactly zero in the first."""
    embedded: list[Tensor] = []

    def watch(_: object, __: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with taking_packs(model), model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
        outputs = token_outputs(without_peft(model), **pack.inputs)[0, second_start:]
        (gradient,) = torch.autograd.grad(outputs.float().square().sum(), embedded[0])
    return bool(gradient[0, :second_start].any())
