"""Prefix trees and the attention over them, against rows that are computed one by one."""

import random

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import AutoConfig, AutoModelForCausalLM

from regraft.data.examples import EMPTY
from regraft.packing import layouts
from regraft.packing.layouts import Branches, Tiles, Varlen
from regraft.packing.paths import FastPath
from regraft.packing.tree import deal, grow_tree, split_into_packs

from reference import attention, varlen_attention

TOOLS, DOCUMENT = list(range(100, 140)), list(range(200, 270))


def rows_with_prefixes():
    """Two prefixes, one nested in one of them, a repeated row, a row that begins another, and unrelated ones."""
    generator = random.Random(0)
    beginnings = [TOOLS, TOOLS + DOCUMENT, DOCUMENT, []] * 3
    rows = [beginning + generator.choices(range(3), k=generator.randint(1, 50)) for beginning in beginnings]
    return [*rows, rows[0], rows[1][:55]]


def test_every_distinct_prefix_is_in_the_pack_exactly_once():
    rows = rows_with_prefixes()
    tree = grow_tree(rows)
    assert len(tree) == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
    for row, path in zip(rows, tree.paths, strict=True):
        assert (tree.input_ids[path].tolist(), tree.positions[path].tolist()) == (row, list(range(len(row))))
    assert len(grow_tree(rows, share=False)) == sum(map(len, rows))


@pytest.mark.parametrize("budget", [1, 100, 200, 10_000])
def test_packs_keep_to_the_budget_and_hold_every_row(budget):
    rows = rows_with_prefixes()
    packs = split_into_packs(rows, budget)
    assert sorted(number for pack in packs for number in pack) == list(range(len(rows)))
    assert all(len(pack) == 1 or len(grow_tree([rows[number] for number in pack])) <= budget for pack in packs)
    assert (len(packs) == 1) == (budget == 10_000)


def test_rows_about_one_document_go_to_one_rank_and_a_common_prompt_to_all():
    by_document = [[document] * 100 + [question] * 5 for question in range(4) for document in (8, 9)]
    assert [{by_document[number][0] for number in hand} for hand in deal(by_document, 2)] == [{8}, {9}]
    assert list(map(len, deal([TOOLS + [question] * 5 for question in range(8)], 2))) == [4, 4]


@pytest.mark.parametrize("window", [None, 1, 45])
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("layout", [Tiles, Branches, Varlen, "Varlen, before torch grouped heads"])
def test_attention_and_its_gradients_are_those_of_each_row_alone(monkeypatch, layout, share, window):
    monkeypatch.setattr(layouts.varlen, "varlen_attn", varlen_attention)
    monkeypatch.setattr(layouts, "_VARLEN_GROUPS_HEADS", layout is Varlen)
    tree = grow_tree(rows_with_prefixes(), share)
    parts = [torch.randn(len(tree), heads, 8, requires_grad=True) for heads in (6, 2, 2)]
    packed = (Varlen if isinstance(layout, str) else layout).of(tree).attend(*parts, 0.3, window)
    actual = torch.cat([packed[path] for path in tree.paths])
    expected = torch.cat([attention(*(part[path] for part in parts), 0.3, window) for path in tree.paths])
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(actual)
    gradients = (torch.autograd.grad(output, parts, upstream) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_torchs_own_kernel_accepts_the_call():
    """It runs only on a GPU, but it can trace shapes anywhere."""
    tree = grow_tree(rows_with_prefixes())
    with FakeTensorMode(allow_non_fake_inputs=True):
        parts = [torch.empty(len(tree), heads, 8, dtype=torch.bfloat16, requires_grad=True) for heads in (6, 2, 2)]
        output = Varlen.of(tree).attend(*parts, 0.3, 45)
        shapes = [gradient.shape for gradient in torch.autograd.grad(output.sum(), parts)]
    assert [output.shape, *shapes] == [parts[0].shape, *(part.shape for part in parts)]


def test_a_shared_keys_gradient_is_not_summed_in_bf16():
    key = torch.ones(1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    layouts._Gather.of(key, torch.zeros(1024, dtype=torch.int64)).sum().backward()
    assert key.grad.item() == 1024  # In bf16, 256 + 1 is 256.


def test_the_host_reads_nothing_from_the_device_in_a_pass(base, monkeypatch):
    """A tensor on the meta device has no values, so any wait for one raises."""
    monkeypatch.setattr(layouts, "has_varlen_kernel", lambda *_: True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base), dtype=torch.bfloat16)
    path = FastPath(model, in_chunks=True)
    with path.in_use():
        loss = path.stage([EMPTY.followed_by(row, [1, 2]) for row in rows_with_prefixes()])()
        loss.backward()
    assert model.get_input_embeddings().weight.grad.is_meta
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()
