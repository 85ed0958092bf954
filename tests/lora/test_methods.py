"""Each method through training, resuming and the verified merge."""

import json
import re

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from regraft import InputError, load_config
from regraft.lora.jobs import ParameterCounts
from regraft.runs.run import ensure_merged
from regraft.runs.validation import RunInputs
from regraft.training.checkpoints import read_history

from reference import (
    assert_matches_plain_training,
    assert_same_function,
    assert_same_weights,
    forget_after,
    state_of,
    textbook_loop,
    weights_of,
    with_adapter,
)
from tiny import byte_tokenizer, save_base

TOKENS = len(byte_tokenizer())
METHODS = {
    "rslora": ({"lora__rslora": True}, {"use_rslora": True}),
    "dora": ({"lora__dora": True}, {"use_dora": True}),
    "lora+": ({"lora__lr_ratio": 4}, {}),
    "pissa": ({"lora__init": "pissa"}, {"init_lora_weights": "pissa"}),
    "layers": ({"lora__layers": "1"}, {"target_modules": r".*\.1\..*\.(\w+_proj|c_attn|c_fc)"}),
    "ranks": ({"lora__ranks": "{FIRST: 2, 1.mlp.FIRST: 6}"}, {"rank_pattern": {"1.mlp.FIRST": 6, "FIRST": 2}}),
    "whole": ({"lora__whole_modules": "lm_head,FIRST"}, {"modules_to_save": ["lm_head", "FIRST"]}),
    "full": ({"lora__whole_modules": "all"}, None),
}


def for_family(settings, family):
    return json.loads(json.dumps(settings).replace("FIRST", "c_fc" if family == "gpt2" else "up_proj"))


def trained_by_peft_alone(run, settings):
    """From the base and PEFT's own settings, without any file of the run's."""
    model = AutoModelForCausalLM.from_pretrained(run.base.folder)
    if settings is not None:
        torch.manual_seed(run.plan.seed)
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)
        model = peft.get_peft_model(model, config)
    _, losses, norms = textbook_loop(run, model.eval())
    return model, losses, norms


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_as_peft_does_resumes_exactly_and_merges(plan, train, tmp_path, family, method):
    base, (ours, theirs) = save_base(tmp_path / "base", family), for_family(METHODS[method], family)
    run = train(plan(model__base=base, train__save_every=3, train__lr=0.003, **ours))
    expected, losses, norms = trained_by_peft_alone(run, theirs)
    history = read_history(run.folder.history)
    assert [step.loss for step in history] == pytest.approx(losses, rel=1e-4)
    assert [step.grad_norm for step in history] == pytest.approx(norms, rel=1e-3)
    assert state_of(run).takes_packs
    trainable = sum(weight.numel() for weight in expected.parameters() if weight.requires_grad)
    assert ParameterCounts.load(run.folder.adapter / "parameters.json").trainable == trainable

    unbroken = weights_of(run.folder.adapter)
    forget_after(run, 3)
    assert state_of(train(run)).resumed_from_step == 3
    assert_same_weights(weights_of(run.folder.adapter), unbroken, tolerance=0)

    ensure_merged(run)
    merged = AutoModelForCausalLM.from_pretrained(run.folder.merged)
    for model in (merged, with_adapter(base, run.folder.adapter)):
        assert_same_function(model, expected, TOKENS, tolerance=1e-3)
    assert merged.config.tie_word_embeddings == (family == "gpt2" and method != "whole")


@pytest.mark.parametrize(
    "settings",
    [
        {"lora__init": "pissa", "lora__dora": True, "lora__lr_ratio": 4, "lora__whole_modules": "norm,lm_head"},
        {"lora__whole_modules": "all", "train__lr": 0.003},
    ],
)
def test_methods_give_the_same_weights_on_other_ranks_and_stages(plan, train, settings):
    common = {"train__save_every": 2, "model__new_tokens": "really", **settings}
    run = train(plan(**common))
    on_one_rank = weights_of(run.folder.adapter)
    for step, ranks, zero in [(2, 2, 3), (0, 1, 1), (4, 2, 2)]:
        forget_after(run, step)
        assert state_of(train(plan(train__ranks=ranks, train__zero=zero, **common))).zero == zero
        assert_same_weights(weights_of(run.folder.adapter), on_one_rank, tolerance=5e-5)
    ensure_merged(run)


@pytest.mark.parametrize("method", ["dora", "pissa", "full"])
def test_methods_train_and_merge_in_half_precision(plan, train, tmp_path, method):
    base = save_base(tmp_path / "base", dtype="bfloat16", tie_word_embeddings=True)
    settings = {"model__base": base, "model__new_tokens": "really", "train__lr": 0.003, **METHODS[method][0]}
    half, exact = (train(plan(train__precision=precision, **settings)) for precision in ("bf16", "fp32"))
    assert state_of(half).final_loss == pytest.approx(state_of(exact).final_loss, rel=0.01)
    ensure_merged(half)


def test_dora_takes_its_dropout_and_whole_tables_take_new_tokens(plan, train):
    plain, noisy = (train(plan(lora__dora=True, lora__dropout=share)) for share in (0, 0.5))
    assert abs(state_of(plain).final_loss - state_of(noisy).final_loss) > 1e-3
    run = train(plan(lora__whole_modules="lm_head", model__new_tokens="really"))
    assert_matches_plain_training(run)
    assert len(weights_of(run.folder.adapter)["base_model.model.model.embed_tokens.weight"]) == TOKENS + 1


@pytest.mark.parametrize("settings", [{"lora__dora": True}, {"lora__whole_modules": "up_proj,norm"}])
def test_methods_on_a_4_bit_base_learn_and_merge(plan, train, settings):
    run = train(plan(model__quantization="nf4", **settings))
    history = read_history(run.folder.history)
    assert history[-1].loss < history[0].loss - 0.3
    ensure_merged(run)


def test_each_method_names_another_run_and_the_defaults_name_the_released_one(plan, config_file):
    runs = [plan(), *(plan(**for_family(ours, "llama")) for ours, _ in METHODS.values())]
    assert len({run.id for run in runs}) == len({RunInputs(run.config).request.key for run in runs}) == len(runs)
    lora = load_config(config_file, {"lora.dora": False, "lora.lr_ratio": 1, "lora.stack_on": "[]"}).lora
    assert lora.identity() == lora.stated() == {"rank": 4, "alpha": 8.0, "dropout": 0.0, "targets": "all-linear"}


def test_full_fine_tuning_has_a_lower_default_rate(plan):
    with_lora, in_full = (plan(train__lr="auto", **more).plan.lr for more in ({}, METHODS["full"][0]))
    assert (with_lora, in_full) == (2e-3, 2e-4)  # The rows' answers are labels.


def test_layers_and_ranks_are_read_in_every_form(config_file):
    for written in ("0-2,5", "[0-2, 5]", [0, 1, 2, 5]):
        assert load_config(config_file, {"lora.layers": written}).lora.layers == [0, 1, 2, 5]
    ranks = load_config(config_file, {"lora.ranks.q_proj": "2", "lora.ranks.layers.1.mlp.up_proj": 8}).lora.ranks
    assert ranks == {"q_proj": 2, "layers.1.mlp.up_proj": 8}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora__layers": "2"}, "has no layer 2. Choose from 0 to 1"),
        ({"lora__layers": "3-1"}, "rising ranges"),
        ({"lora__ranks": "{qproj: 2}"}, "Did you mean 'q_proj'"),
        ({"lora__ranks": "{k_proj: 2}", "lora__targets": "q_proj"}, "the adapter has no layer 'k_proj'"),
        ({"lora__whole_modules": "lmhead"}, "Did you mean 'lm_head'"),
        ({"lora__whole_modules": "all", "lora__dora": True}, "lora.dora has no effect"),
        ({"lora__init": "pissa", "model__quantization": "nf4"}, "4 bits cannot hold"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_training(plan, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan(**settings)
