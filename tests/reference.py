"""Independent computations with plain transformers, PEFT and torch, and ways to compare with them."""

import shutil
from itertools import groupby
from pathlib import Path

import peft
import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from regraft.data.store import TokenStore
from regraft.runs.folder import list_checkpoints
from regraft.training.checkpoints import TrainingState, read_history
from regraft.training.schedule import BatchOrder


def with_adapter(base, adapter, **options):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tokens = len(AutoTokenizer.from_pretrained(adapter if (adapter / "tokenizer.json").exists() else base))
    if tokens > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(tokens)
    return PeftModel.from_pretrained(model, adapter, **options).eval()


def random_adapter(base, folder, seed=1, **settings):
    """An adapter that plain PEFT wrote, with no tensor left at its start."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    return Path(folder)


def dequantized(base, out):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    rounded = AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4, device_map="cpu").dequantize()
    model = AutoModelForCausalLM.from_pretrained(base)
    for name, weight in model.named_parameters():
        is_transposed = model.config.model_type == "gpt2" and weight.ndim == 2 and ".h." in name
        weight.data = (rounded.get_parameter(name).T if is_transposed else rounded.get_parameter(name)).contiguous()
    model.save_pretrained(shutil.copytree(base, out))
    return out


def dense_updates(base, adapter):
    """What PEFT's own merge adds to each weight of the base, in double precision."""
    before = AutoModelForCausalLM.from_pretrained(base).double().state_dict()
    after = with_adapter(base, Path(adapter)).double().merge_and_unload().state_dict()
    changes = {name: after[name][: len(weight)] - weight for name, weight in before.items()}
    return {name: change for name, change in changes.items() if change.any()}


def truncated(matrix, rank):
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return left[:, :rank] * values[:rank] @ right[:rank]


def assert_same_updates(actual, expected, tolerance=1e-6):
    assert expected
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def assert_same_function(model, expected, tokens, tolerance=1e-4):
    ids = torch.arange(tokens)[None]
    torch.testing.assert_close(
        model(ids).logits[..., :tokens], expected(ids).logits[..., :tokens], atol=tolerance, rtol=0
    )


def fingerprint(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def mean_loss(model, sequences):
    """Row by row, with the model's own loss. `sequences` are (input_ids, labels) pairs."""
    total, count = 0, 0
    for input_ids, labels in sequences:
        trained = sum(label != -100 for label in labels[1:])
        total = total + trained * model(input_ids=torch.tensor([input_ids]), labels=torch.tensor([labels])).loss
        count += trained
    return total / count


def completion_sequences(tokenizer, rows):
    for row in rows:
        prompt = tokenizer(row["prompt"]).input_ids
        answer = [*tokenizer(row["completion"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        yield prompt + answer, [-100] * len(prompt) + answer


def plain_training(run, base=None, loss_of=mean_loss):
    """The run's experiment in a textbook loop. Returns the weights, and each step's loss and gradient norm."""
    return textbook_loop(
        run, with_adapter(base or run.base.folder, run.folder.initial_adapter, is_trainable=True), loss_of
    )


def textbook_loop(run, model, loss_of=mean_loss):
    order = BatchOrder(store := TokenStore(run.data.folder), run.plan.seed, run.plan.batch_size)

    def loss_at(step):
        return loss_of(model, [(store[at].input_ids, store[at].labels) for at in order.positions(step)])

    return steps_of_adam(run, model, loss_at)


def steps_of_adam(run, model, loss_at):
    plan, losses, norms = run.plan, [], []
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter], "ratio": run.config.lora.lr_ratio if "lora_B" in name else 1}
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    ]
    optimizer = torch.optim.AdamW(groups, betas=plan.betas, eps=plan.eps, weight_decay=plan.weight_decay)
    for step in range(1, plan.steps + 1):
        loss = loss_at(step)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, plan.max_grad_norm).item())
        for group in optimizer.param_groups:
            group["lr"] = plan.lr_at(step) * group["ratio"]
        optimizer.step()
        optimizer.zero_grad()
    is_adapted = isinstance(model, PeftModel)
    return get_peft_model_state_dict(model, save_embedding_layers=False) if is_adapted else None, losses, norms


def attention(query, key, value, scale, window=None, is_causal=True, chunk=None, softcap=None, sinks=None):
    """One row, as [tokens, heads, width]."""
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    back = torch.arange(len(key))[:, None] - torch.arange(len(key))
    scores = scale * torch.einsum("qhd,khd->hqk", query, key)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    chunks = torch.arange(len(key)) // (chunk or len(key))
    is_hidden = (back < 0) & is_causal | (back.abs() >= (window or len(key))) | (chunks[:, None] != chunks)
    scores = scores.masked_fill(is_hidden, -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = weights * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights, value)


def state_of(run):
    return TrainingState.load(run.folder.adapter / "training.json")


def losses_of(run):
    return [step.loss for step in read_history(run.folder.history)]


def forget_after(run, last_step):
    """Leaves the folder as a kill would that came after later steps had run but before they were saved."""
    shutil.rmtree(run.folder.adapter)
    for step, path in list_checkpoints(run.folder.checkpoints).items():
        if step > last_step:
            shutil.rmtree(path)


def weights_of(adapter):
    return load_file(adapter / "adapter_model.safetensors")


def assert_same_weights(actual, expected, tolerance=2e-5):
    assert all(tensor.any() for tensor in expected.values()), "an untrained tensor would compare equal in any case"
    torch.testing.assert_close(actual, dict(expected), atol=tolerance, rtol=0)


def assert_matches_plain_training(run, base=None):
    weights, losses, norms = plain_training(run, base)
    history = read_history(run.folder.history)
    assert [step.loss for step in history] == pytest.approx(losses, rel=1e-5)
    assert [step.grad_norm for step in history] == pytest.approx(norms, rel=1e-4)
    assert_same_weights(weights_of(run.folder.adapter), weights)


def trained_spans(tokenizer, example):
    runs = groupby(example.labels, key=lambda label: label != -100)
    return [tokenizer.decode(list(labels)) for is_trained, labels in runs if is_trained]
