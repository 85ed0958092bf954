"""Prefix trees and the attention over them, against rows that are computed one by one."""

import random
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from regraft.data.tokenize import EMPTY
from regraft.forward import attention
from regraft.forward.attention import Bidirectional, Branches, Tiles, Varlen
from regraft.forward.packing import build_prefix_tree, shard, side_by_side, split_into_packs
from regraft.forward.paths import FastPath
from regraft.forward.scores import Scoring

import reference

TOOLS, DOCUMENT = list(range(100, 140)), list(range(200, 270))
# The widths of queries and of values, and how often the flash kernel is called for them.
WIDTHS = {
    "the widest": ((256, 256), 1),
    "Gemma 4's wider heads": ((512, 512), 0),
    "DeepSeek's narrower values": ((24, 16), 1),
    "wider values": ((16, 24), 1),
    "no multiple of 8": ((12, 12), 1),
}


def rows_with_prefixes():
    """Two prefixes, one nested in one of them, a repeated row, a row that begins another, and unrelated ones."""
    generator = random.Random(0)
    beginnings = [TOOLS, TOOLS + DOCUMENT, DOCUMENT, []] * 3
    rows = [resume_point + generator.choices(range(3), k=generator.randint(1, 50)) for resume_point in beginnings]
    return [*rows, rows[0], rows[1][:55]]


def test_every_distinct_prefix_is_in_the_pack_exactly_once():
    rows = rows_with_prefixes()
    tree = build_prefix_tree(rows)
    assert len(tree) == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
    for row, path in zip(rows, tree.paths, strict=True):
        assert (tree.input_ids[path].tolist(), tree.positions[path].tolist()) == (row, list(range(len(row))))
    assert len(build_prefix_tree(rows, share=False)) == sum(map(len, rows))


@pytest.mark.parametrize("budget", [1, 100, 200, 10_000])
def test_packs_keep_to_the_budget_and_hold_every_row(budget):
    rows = rows_with_prefixes()
    packs = split_into_packs(rows, budget)
    assert sorted(number for pack in packs for number in pack) == list(range(len(rows)))
    assert all(len(pack) == 1 or len(build_prefix_tree([rows[number] for number in pack])) <= budget for pack in packs)
    assert (len(packs) == 1) == (budget == 10_000)


def test_rows_about_one_document_go_to_one_rank_and_a_common_prompt_to_all():
    by_document = [[document] * 100 + [question] * 5 for question in range(4) for document in (8, 9)]
    assert [{by_document[number][0] for number in shard} for shard in shard(by_document, 2)] == [{8}, {9}]
    assert list(map(len, shard([TOOLS + [question] * 5 for question in range(8)], 2))) == [4, 4]


def assert_each_row_attends_alone(
    layout, tree, widths=(8, 8), window=None, dtype=torch.float32, device="cpu", scale=None, heads=(6, 2), **more
):
    """`heads` are the queries' and the keys', and `widths` the queries' and the values'. It checks gradients too."""
    torch.manual_seed(0)
    shapes = (heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])
    parts = [torch.randn(len(tree), *shape).to(dtype).float().requires_grad_() for shape in shapes]
    packed = layout.to(device).attend(*(part.to(device, dtype) for part in parts), Scoring(scale, window, **more))
    packed = packed.float().cpu()
    alone = partial(
        reference.attention,
        scale=scale or widths[0] ** -0.5,
        window=window,
        is_causal=not isinstance(layout, Bidirectional),
        **more,
    )
    actual = torch.cat([packed[path] for path in tree.paths])
    expected = torch.cat([alone(*(part[path] for part in parts)) for path in tree.paths])
    upstream, tolerance = torch.randn_like(actual), 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    found, wanted = ((output, *torch.autograd.grad(output, parts, upstream)) for output in (actual, expected))
    if dtype == torch.float32:
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(found[1:], wanted[1:], atol=1e-4, rtol=0)
    for one, other in zip(found, wanted, strict=True):
        assert (one - other).norm() <= tolerance * max(other.norm(), wanted[0].norm())


@pytest.mark.parametrize("window", [None, 1, 45])
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("layout", [Tiles, Branches])
def test_attention_and_its_gradients_are_those_of_each_row_alone(layout, share, window):
    tree = build_prefix_tree(rows_with_prefixes(), share)
    assert_each_row_attends_alone(layout.of(tree), tree, window=window, scale=0.3)


@pytest.mark.parametrize("window", [None, 1, 45])
@pytest.mark.parametrize("share", [True, False])
def test_so_are_those_of_the_flash_kernel(flash_kernel, share, window):
    tree = build_prefix_tree(rows_with_prefixes(), share)
    assert_each_row_attends_alone(Varlen.of(tree), tree, window=window, dtype=torch.float16, scale=0.3)
    assert len(flash_kernel) == 1


@pytest.mark.parametrize(
    "more",
    [{"chunk": 20}, {"softcap": 0.5}, {"sinks": torch.linspace(-2, 3, 6), "window": 9}],
    ids=["chunks", "a cap", "sinks"],
)
@pytest.mark.parametrize("layout", [Tiles, Branches, Varlen])
def test_so_are_those_with_other_scores(monkeypatch, layout, more):
    monkeypatch.setattr("regraft.forward.scores._QUERIES_AT_ONCE", 16)
    tree = build_prefix_tree(rows_with_prefixes())
    assert_each_row_attends_alone(layout.of(tree), tree, **more)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["run by run", "the kernel"])
def test_an_encoders_window_reaches_both_ways(flash_kernel, dtype):
    tree = side_by_side(rows_with_prefixes())
    assert_each_row_attends_alone(Bidirectional.of(tree, torch.device("cpu"), dtype), tree, window=7, dtype=dtype)
    assert len(flash_kernel) == (dtype == torch.float16)


@pytest.mark.parametrize("is_encoder", [False, True])
@pytest.mark.parametrize(("widths", "calls"), WIDTHS.values(), ids=WIDTHS)
def test_heads_that_the_kernel_refuses_are_padded_or_take_another_layout(flash_kernel, widths, calls, is_encoder):
    tree = (side_by_side if is_encoder else build_prefix_tree)(rows_with_prefixes())
    layout = (Bidirectional.of if is_encoder else attention.lay_out)(tree, torch.device("cpu"), torch.float16)
    assert_each_row_attends_alone(layout, tree, widths, dtype=torch.float16)
    assert len(flash_kernel) == calls


def test_an_encoders_pack_has_a_window_so_that_torch_does_not_give_it_to_cudnn(flash_kernel):
    tree = side_by_side([[1] * 30, [2] * 7])
    assert_each_row_attends_alone(Bidirectional.of(tree, torch.device("cpu"), torch.float16), tree, dtype=torch.float16)
    assert flash_kernel == [(30, 30)]


def test_a_shared_keys_gradient_is_not_summed_in_bf16():
    key = torch.ones(1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    attention._Gather.of(key, torch.zeros(1024, dtype=torch.int64)).sum().backward()
    assert key.grad.item() == 1024  # In bf16, 256 + 1 is 256.


def test_the_host_reads_nothing_from_the_device_in_a_pass(base, monkeypatch):
    """A tensor on the meta device has no values, so any wait for one raises."""
    monkeypatch.setattr(attention, "has_kernel", lambda *_: True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base), dtype=torch.bfloat16)
    path = FastPath(model, in_chunks=True)
    with path.in_use():
        loss = path.stage([EMPTY.followed_by(row, [1, 2]) for row in rows_with_prefixes()])()
        loss.backward()
    assert model.get_input_embeddings().weight.grad.is_meta
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()
