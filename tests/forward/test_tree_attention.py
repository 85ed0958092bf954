"""Attention on a prefix tree against each row's own. Without a GPU, Triton's interpreter runs the kernels."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from models.test_families import two_prompts

from regraft.forward import kernels, tree_attention
from regraft.forward.attention import Varlen
from regraft.forward.kernels import attention
from regraft.forward.packing import build_prefix_tree

from forward.test_cuda_graphs import captured  # noqa: F401
from forward.test_packing import assert_each_row_attends_alone, rows_with_prefixes
from reference import losses_of, plain_training, state_of
from tiny import save_base

TREES = {
    "shared prefixes": build_prefix_tree(rows_with_prefixes()),
    "nothing shared, and padding": build_prefix_tree([[1] * 150, [2], [3] * 7], share=False).padded(128),
    "many branches in a tile": build_prefix_tree([[1] * 63 + [n // 9, n // 3, n] for n in range(40)]),
    "one token": build_prefix_tree([[1]]),
}


def assert_the_kernels_attend_within_rows(tree, width, device, dtype, heads=(6, 2)):
    layout = Varlen.of(tree).to(device)

    def attend(query, key, value, scoring):
        return tree_attention.attend(query, key, value, layout.keys, layout.lineage, scoring.scale_for(query))

    always = SimpleNamespace(to=lambda device: SimpleNamespace(attend=attend))
    assert_each_row_attends_alone(always, tree, (width, width), None, dtype, device, heads=heads)


@pytest.mark.parametrize(("tree", "width"), [*zip(TREES.values(), (8, 24, 8, 64), strict=True)], ids=TREES)
def test_outputs_and_gradients_are_those_of_each_row_alone(tree, width):
    assert_the_kernels_attend_within_rows(tree, width, torch.device("cpu"), torch.float16)


@pytest.mark.parametrize("heads", [(1, 1), (2, 1), (7, 1)], ids=str)
def test_any_number_of_query_heads_to_a_key_head(heads):
    assert_the_kernels_attend_within_rows(
        TREES["many branches in a tile"], 8, torch.device("cpu"), torch.float16, heads
    )


@pytest.fixture
def calls(monkeypatch, fresh_compiler, tracing_compiler):
    """The interpreter cannot multiply in bf16."""
    own = {name: getattr(attention, name) for name in ("attend", "gradients")}

    def in_fp32(name, *parts):
        first, second = own[name](
            *(one.float() if getattr(one, "dtype", 0) == torch.bfloat16 else one for one in parts)
        )
        return first.bfloat16(), second

    monkeypatch.setattr(attention, "attend", spy := mock.Mock(wraps=lambda *parts: in_fp32("attend", *parts)))
    monkeypatch.setattr(attention, "gradients", lambda *parts: in_fp32("gradients", *parts))
    monkeypatch.setattr(kernels, "are_tuned_for", lambda device, dtype: True)
    return spy.call_args_list


@pytest.mark.usefixtures("captured")
@pytest.mark.parametrize(("window", "longest"), [(None, 2048), (5, 2048), (None, 10)])
def test_a_compiled_run_uses_them_unless_it_has_a_window_or_long_rows(
    plan, train, calls, tmp_path, monkeypatch, request, window, longest
):
    if not (uses_them := not window and longest > 10):
        request.getfixturevalue("dynamo_alone")
    monkeypatch.setattr(tree_attention, "_LONGEST_ROW", longest)
    base = save_base(tmp_path / "base", "mistral", sliding_window=window, num_hidden_layers=1)
    settings = {"train__precision": "bf16", "train__compile": True, "train__max_steps": 2}
    run = train(plan(two_prompts(), model__base=base, lora__targets=["q_proj", "k_proj", "v_proj"], **settings))
    assert (state_of(run).compiled, state_of(run).cuda_graphs, bool(calls)) == (True, True, uses_them)
    assert losses_of(run) == pytest.approx(plain_training(run)[1], rel=0.01)
