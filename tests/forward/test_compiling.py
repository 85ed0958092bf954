from itertools import count

import pytest
import torch
from torch._dynamo.utils import counters

from regraft.forward import compiling
from regraft.models.loading import replaced_forwards
from regraft.training import task

from reference import assert_matches_plain_training, state_of

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def test_one_compilation_serves_every_block_and_length(plan, train, tracing_compiler):
    rows = [{"prompt": f"the quick brown fox {n} " * (3 + n % 5), "completion": "no, odd"} for n in range(20)]
    run = train(plan(rows, train__compile=True, train__activation_checkpointing=True, lora__targets="q_proj,up_proj"))
    assert state_of(run).compiled
    assert counters["stats"]["unique_graphs"] == 2  # a block, and the loss
    assert_matches_plain_training(run)


@pytest.mark.parametrize("limit", [2, 64], ids=["within the check's pass", "in each pass"])
def test_blocks_that_would_be_compiled_again_and_again_are_not_compiled(plan, train, monkeypatch, caplog, limit):
    def with_a_constant_that_changes(block):
        def forward(*inputs, own=block.forward, **options):
            return compiled(own(*inputs, **options), str(next(numbers)))

        return forward

    compiled, numbers = torch.compile(lambda states, text: states + 0 * len(text + "."), backend="eager"), count()
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(
        compiling, "replaced_forwards", lambda blocks, _: replaced_forwards(blocks, with_a_constant_that_changes)
    )
    with torch._dynamo.config.patch(recompile_limit=limit - 1):
        run = train(plan(train__compile=True))
    assert (state_of(run).takes_packs, state_of(run).compiled) == (True, False)
    assert "compiled again and again" in caplog.text
    assert counters["stats"]["unique_graphs"] <= 2


def test_without_a_compiler_the_run_says_so_and_stays_on_the_fast_path(plan, train, caplog):
    with torch._inductor.config.patch({"cpp.cxx": ("/no/such/compiler",)}):
        run = train(plan(train__compile=True, lora__targets="down_proj"))  # The last layer has the least to trace.
    assert (state_of(run).takes_packs, state_of(run).compiled) == (True, False)
    assert "goes on without compiling" in caplog.text
    assert_matches_plain_training(run)


@pytest.mark.parametrize(("steps", "is_long"), [(2, False), (60, True)])
def test_only_a_long_run_compiles(plan, train, monkeypatch, steps, is_long):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled.append(function) or function)
    monkeypatch.setattr(compiling, "_BREAK_EVEN_FLOPS", 1e8)
    monkeypatch.setattr(task, "is_worth_compiling", lambda *sizes: compiling.is_worth_compiling(*sizes[:2], "cuda"))
    assert state_of(train(plan(train__max_steps=steps))).compiled == bool(compiled) == is_long


def test_a_cpu_compiles_only_when_told_to():
    assert not compiling.is_worth_compiling(10**9, 10**12, "cpu")
