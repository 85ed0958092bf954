"""The output folders of TRL, the Trainer, FlagEmbedding and m4, as they are."""

import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from regraft.data.store import TokenStore
from regraft.runs.run import ensure_merged

from reference import (
    assert_same_function,
    completion_sequences,
    fingerprint,
    mean_loss,
    random_adapter,
    weights_of,
    with_adapter,
)
from tiny import byte_tokenizer, chat, parity_rows, save_base

TOKENS = len(byte_tokenizer())


class Trap:
    """Makes a folder if it is ever unpickled."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def train_with_trl(model, tokenizer, out, lora, steps=10, **more):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    settings = {"max_steps": steps, "save_steps": 1, "save_total_limit": 3, "learning_rate": 0.01, "report_to": "none"}
    arguments = SFTConfig(out, use_cpu=True, bf16=False, per_device_train_batch_size=4, **settings, **more)
    rows = Dataset.from_list(parity_rows(16))
    trainer = SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer, peft_config=lora)
    trainer.train()
    trainer.model.eval()
    return trainer


def loss_of(model, tokenizer):
    return pytest.approx(mean_loss(model, completion_sequences(tokenizer, parity_rows(7, start=100))).item(), rel=1e-4)


@pytest.fixture
def score(regraft, config_file):
    return lambda model: regraft("evaluate", model, config_file, "--evaluate.metrics=loss")["metrics"]["candidate"][
        "loss"
    ]


@pytest.fixture
def assert_taken_as_it_is(regraft, score, plan, train):
    """`folder` merges into `model`, scores like it and is continued from it, and is left as it was."""

    def check(folder, model, tokenizer, base):
        before = fingerprint(folder)
        regraft("merge", folder, "--out=merged")
        assert_same_function(AutoModelForCausalLM.from_pretrained("merged"), model, len(tokenizer))
        assert AutoTokenizer.from_pretrained("merged").get_vocab() == tokenizer.get_vocab()
        assert score(folder) == loss_of(model, tokenizer)
        run = train(plan(model__base=base, lora__continue_from=folder, lora__rank=6))
        assert_same_function(with_adapter(base, run.folder.initial_adapter), model, len(tokenizer))
        ensure_merged(run)
        assert (fingerprint(folder), Path("unpickled").exists()) == (before, False)

    return check


def test_trls_folder_gives_its_final_adapter_or_else_the_latest_complete_checkpoint(
    assert_taken_as_it_is, regraft, score, base, caplog
):
    tokenizer = AutoTokenizer.from_pretrained(base)
    trainer = train_with_trl(str(base), tokenizer, "trl", peft.LoraConfig(r=4, target_modules="all-linear"), steps=11)
    os.truncate("trl/checkpoint-11/adapter_model.safetensors", 500)
    shutil.copytree("trl/checkpoint-9", "trl/checkpoint-12", ignore=shutil.ignore_patterns("trainer_state.json"))
    for name in ("optimizer.pt", "training_args.bin"):
        torch.save(Trap(), f"trl/checkpoint-10/{name}")
    assert_taken_as_it_is("trl", with_adapter(base, Path("trl/checkpoint-10")), tokenizer, base)
    assert "checkpoint-12: it has no trainer_state.json" in caplog.text
    assert "checkpoint-11: adapter_model.safetensors is missing or cut short" in caplog.text

    trainer.save_model("trl")
    assert score("trl") == loss_of(trainer.model, tokenizer)
    os.truncate("trl/adapter_model.safetensors", 500)
    assert "is damaged" in regraft("merge", "trl", "--out=out", status=2)


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("llama", True), ("phi", False)])
@pytest.mark.parametrize("whole", [None, ["embed_tokens", "lm_head"]])
def test_tables_that_trl_resized_and_padded_keep_their_rows(assert_taken_as_it_is, tmp_path, family, tied, whole):
    base = save_base(tmp_path / "base", family, tie_word_embeddings=tied)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["really"])
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    if family == "phi":
        model.lm_head.bias.data[TOKENS] = 1
    lora = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=whole)
    merged = train_with_trl(model, tokenizer, "trl", lora, steps=2).model.merge_and_unload()
    for name, tensor in list(merged.lm_head.named_parameters()):  # The padding takes no share of the probability.
        setattr(merged.lm_head, name, torch.nn.Parameter(tensor[: len(tokenizer)]))
    merged.config.vocab_size = len(tokenizer)
    assert_taken_as_it_is("trl", merged, tokenizer, base)


def test_a_chat_template_that_trl_cloned_comes_with_its_tokens(assert_taken_as_it_is, plan, tmp_path):
    base, chatty = save_base(tmp_path / "base", tokenizer=byte_tokenizer(chat_template=None)), byte_tokenizer()
    chatty.add_special_tokens({"eos_token": "<|turn|>"})
    chatty.chat_template = chatty.chat_template.replace("<|im_end|>", "<|turn|>")
    chatty.save_pretrained("chatty")
    lora, tokenizer = peft.LoraConfig(r=4, target_modules=["q_proj"]), AutoTokenizer.from_pretrained(base)
    trainer = train_with_trl(str(base), tokenizer, "trl", lora, steps=2, chat_template_path="chatty")
    tokenizer = trainer.processing_class
    assert_taken_as_it_is("trl", trainer.model, tokenizer, base)
    assert GenerationConfig.from_pretrained("merged").eos_token_id == [TOKENS, 0]
    data = plan([chat("Hi", "yes")], model__base=base, lora__continue_from="trl").data
    assert TokenStore(data.folder)[0].input_ids[-1] == tokenizer.convert_tokens_to_ids("<|turn|>") == TOKENS


def test_lora_on_a_padded_head_merges_and_lost_rows_are_reported(regraft, base, caplog):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["really"])
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    model.save_pretrained("head")
    tokenizer.save_pretrained("head")
    regraft("merge", "head", "--out=merged")
    assert_same_function(AutoModelForCausalLM.from_pretrained("merged"), model, TOKENS)
    assert "1 tokens that neither base nor adapter has a row for" in caplog.text


def test_a_variant_with_factors_of_other_shapes_still_merges(regraft, base):
    blocks = peft.BdLoraConfig(target_modules_bd_a=["q_proj"], nblocks=2)
    adapter = random_adapter(base, "blocks", target_modules=["q_proj"], use_bdlora=blocks)
    regraft("merge", adapter, "--out=merged")
    assert_same_function(AutoModelForCausalLM.from_pretrained("merged"), with_adapter(base, adapter), TOKENS)


def test_a_trainers_whole_model_is_scored_and_has_nothing_to_merge(regraft, score, base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = train_with_trl(str(base), tokenizer, "full", lora=None, steps=2).model
    assert score("full") == loss_of(model, tokenizer)
    assert "holds a whole model and no adapter" in regraft("merge", "full", "--out=out", status=2)
    for checkpoint in Path("full").glob("checkpoint-*"):
        (checkpoint / "model.safetensors").unlink()
    assert "no complete checkpoint" in regraft("merge", "full", "--out=out", status=2)


def test_pickled_weights_are_read_and_nothing_else_is(assert_taken_as_it_is, regraft, base):
    adapter = random_adapter(base, "old")
    model, weights = with_adapter(base, adapter), weights_of(adapter)
    torch.save(weights, "old/adapter_model.bin")
    Path("old/adapter_model.safetensors").unlink()
    assert_taken_as_it_is("old", model, byte_tokenizer(), base)
    torch.save(weights | {"trap": Trap()}, "old/adapter_model.bin")
    assert "is not unpickled" in regraft("merge", "old", "--out=out", status=2)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("is_finished", [False, True])
def test_flagembeddings_headless_adapter_comes_with_its_pickled_table(
    assert_taken_as_it_is, regraft, tmp_path, is_finished
):
    base = save_base(tmp_path / "base", tie_word_embeddings=True)
    body, tokenizer = AutoModel.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<instruct>", "<query>", "<response>"]})
    body.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    Path("flag/embedding").mkdir(parents=True)
    torch.save(body.embed_tokens, "flag/embedding/emb.pth")
    lora = peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=4, target_modules=["v_proj"], init_lora_weights=False)
    adapted, save = peft.get_peft_model(body, lora), "flag" if is_finished else "flag/checkpoint-7"
    adapted.save_pretrained(save, save_embedding_layers=False)
    tokenizer.save_pretrained(save)
    model = AutoModelForCausalLM.from_pretrained(base, vocab_size=len(tokenizer), ignore_mismatched_sizes=True)
    model.model.load_state_dict(adapted.merge_and_unload().state_dict())
    assert_taken_as_it_is("flag", model, tokenizer, base)
    assert list(regraft("adapter", "inspect", "flag")["added_tokens"]) == ["<instruct>", "<query>", "<response>"]
    torch.save(Trap(), "flag/embedding/emb.pth")
    assert "is not unpickled" in regraft("merge", "flag", "--out=out", status=2)
    assert not Path("unpickled").exists()


def test_m4s_latest_finished_step_is_merged_into_its_own_base(regraft, score, plan, train, base, tmp_path, caplog):
    tokenizer, trained_base = byte_tokenizer(), save_base(tmp_path / "trained", initializer_range=0.05)
    for step in (9, 10, 11):
        random_adapter(base, f"m4/opt_step-{step}/unwrapped_adapter", seed=step)
        AutoModelForCausalLM.from_pretrained(trained_base).save_pretrained(f"m4/opt_step-{step}/unwrapped_model")
        tokenizer.save_pretrained(f"m4/opt_step-{step}/tokenizer")
    for step in (9, 10):
        Path(f"m4/opt_step-{step}/finished-saving").touch()
    model = with_adapter(trained_base, Path("m4/opt_step-10/unwrapped_adapter"))
    regraft("merge", "m4", "--out=merged")
    assert_same_function(AutoModelForCausalLM.from_pretrained("merged"), model, TOKENS)
    assert score("m4") == loss_of(model, tokenizer)
    assert "did not finish" in regraft("merge", "m4/opt_step-11", "--out=out", status=2)
    continued = plan(lora__continue_from="m4").parents.continued.folder
    torch.testing.assert_close(weights_of(continued), weights_of(Path("m4/opt_step-10/unwrapped_adapter")))
    assert "m4 may have trained the base" in caplog.text
    run = train(plan(lora__continue_from="m4", model__base="m4/opt_step-10/unwrapped_model"))
    assert_same_function(with_adapter(trained_base, run.folder.initial_adapter), model, TOKENS)
    regraft("merge", run.folder.root, "--out=continued")

    shutil.rmtree("m4/opt_step-10/unwrapped_adapter")
    assert score("m4") == loss_of(AutoModelForCausalLM.from_pretrained(trained_base), tokenizer)
