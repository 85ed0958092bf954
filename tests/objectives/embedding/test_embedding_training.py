"""The contrastive objective, against a textbook loop on plain PEFT."""

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoModel, AutoTokenizer

from regraft.lora.jobs import ensure_initial_adapter
from regraft.objectives.embedding.embedding_tokenizer import Tokens
from regraft.objectives.embedding.forward import PackedTexts, PaddedTexts
from regraft.objectives.embedding.sampling import SampledRow
from regraft.objectives.embedding.store import GroupStore
from regraft.objectives.embedding.training import Contrastive, ContrastiveLoss
from regraft.runs.run import ensure_merged
from regraft.training.checkpoints import STATE, TrainingState, read_history
from regraft.training.distributed import World
from regraft.training.schedule import BatchOrder

from embedders import flag_rows, save_encoder, textbook_loss, topic_rows, vector_of
from reference import assert_same_weights, forget_after, weights_of
from tiny import save_base

SOFT = {"embedding__temperature": 0.2, "train__max_steps": 3, "train__batch_size": 8}
ONE_RANK = World(0, 1, torch.device("cpu"))


def as_flag_rows(pairs):
    return [{"query": pair["query"], "pos": [pair["positive"]]} for pair in pairs]


def textbook_training(run, rows, **loss):
    """Every text goes through the model alone. Returns the weights, and each step's loss and gradient norm."""
    model = PeftModel.from_pretrained(
        AutoModel.from_pretrained(run.base.folder), run.folder.initial_adapter, is_trainable=True
    )
    tokenizer, plan, is_decoder = AutoTokenizer.from_pretrained(run.base.folder), run.plan, run.base.shape.is_causal_lm

    def embed(text):
        ids = tokenizer.encode(text) + [tokenizer.eos_token_id] * is_decoder
        return vector_of(model.eval(), ids, "last" if is_decoder else "mean")

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, betas=plan.betas, eps=plan.eps, weight_decay=0)
    order, figures = BatchOrder(GroupStore(run.data.folder), plan.seed, plan.batch_size), []
    for step in range(1, plan.steps + 1):
        value = textbook_loss(embed, [rows[at] for at in order.positions(step)], temperature=0.2, **loss)
        value.backward()
        figures += [value.item(), torch.nn.utils.clip_grad_norm_(parameters, plan.max_grad_norm).item()]
        optimizer.param_groups[0]["lr"] = plan.lr_at(step)
        optimizer.step()
        optimizer.zero_grad()
    return get_peft_model_state_dict(model, save_embedding_layers=False), figures


def assert_textbook(run, rows, **loss):
    weights, figures = textbook_training(run, rows, **loss)
    found = [figure for step in read_history(run.folder.history) for figure in (step.loss, step.grad_norm)]
    assert found == pytest.approx(figures, rel=1e-3)
    assert_same_weights(weights_of(run.folder.adapter), weights, tolerance=1e-4)
    return TrainingState.load(run.folder.adapter / STATE)


@pytest.mark.parametrize(
    "engine",
    [
        {},
        {"train__micro_batch_tokens": 32},
        {"train__micro_batch_tokens": 32, "train__activation_checkpointing": True, "train__fast_path": False},
        {"train__ranks": 2},
        {"train__ranks": 2, "train__zero": 3, "train__micro_batch_tokens": 24},
    ],
    ids=["at once", "in chunks", "plain", "two ranks", "sharded chunks"],
)
def test_eight_pairs_give_one_gradient_however_they_are_divided(plan_embedder, train, engine):
    """Of 17 rows, an epoch's last batch is a single one, which leaves a rank with next to nothing."""
    run = train(plan_embedder(rows := topic_rows(17), **SOFT | engine | {"train__max_steps": 4}))
    assert assert_textbook(run, as_flag_rows(rows)).takes_packs == engine.get("train__fast_path", True)


@pytest.mark.parametrize(
    ("family", "is_packed"),
    [
        ("llama", True),
        ("gpt2", True),
        ("mamba", False),
        ("roberta", True),
        ("distilbert", True),
        ("mpnet", True),
        ("modernbert", True),
    ],
)
def test_other_architectures_train_alike_and_merge(plan_embedder, train, tmp_path, family, is_packed):
    if family in ("llama", "gpt2", "mamba"):
        base = save_base(tmp_path / "base", family, tie_word_embeddings=False)
    else:  # as they are published: with a head for masked words, and without the pooler
        base = save_encoder(tmp_path / "base", family, transformers.AutoModelForMaskedLM)
    run = train(plan_embedder(rows := topic_rows(16), model__base=base, **SOFT))
    state = assert_textbook(run, as_flag_rows(rows))
    assert (state.fast_path, state.padded_because is None) == (True, is_packed)
    assert not ensure_merged(run)


def test_an_encoder_is_recognised_although_its_first_tokens_are_alike(encoder):
    model = transformers.AutoModel.from_pretrained(encoder).requires_grad_(False)
    model.get_input_embeddings().weight[:10] = 0.1
    assert PackedTexts.of(model, "mean").bidirectional


@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        ({"embedding__distillation": 0.5}, {"distillation": 0.5}),
        ({"embedding__dimensions": "8,16"}, {"widths": (8, 16, 32)}),
        ({"embedding__in_batch_negatives": False}, {"shares": False}),
    ],
)
def test_hard_negatives_with_teacher_scores_and_shorter_vectors(plan_embedder, train, settings, loss):
    rows = flag_rows(4, pos_scores=[3.0], neg_scores=[2.5, 0.0, 1.0]) + flag_rows(8)[4:]
    rows[5]["neg"] = rows[5]["neg"][:1]
    assert_textbook(train(plan_embedder(rows, **SOFT | settings)), rows, **loss)


def test_two_answers_to_one_query_are_not_pushed_apart(plan_embedder, train):
    rows = [{"query": f"q {n % 3}", "pos": [f"yes {n}"], "neg": [f"yes {(n + 3) % 6}", f"no {n}"]} for n in range(6)]
    without_false_negatives = [row | {"neg": row["neg"][1:]} for row in rows]
    assert_textbook(train(plan_embedder(rows, **SOFT)), without_false_negatives)


def test_rows_with_the_same_positive_have_nothing_to_push_apart(plan_embedder, train):
    """The two spellings are the same tokens."""
    rows = [
        {"query": "a", "positive": "apple"},
        {"query": "b", "positive": "apple"},
        {"query": "c", "positive": "Apple"},
    ]
    steps = read_history(train(plan_embedder(rows, **SOFT)).folder.history)
    assert [(step.loss, step.grad_norm) for step in steps] == [(0, 0)] * 3


def test_a_resumed_run_draws_the_same_passages_examples_and_dropout(plan_embedder, train, base):
    rows = [row | {"pos": [*row["pos"], f"also {n}"]} for n, row in enumerate(flag_rows(12))]
    in_context = {"embedding__in_context": True, "embedding__instruction": "find", "embedding__group_size": 2}
    run = train(plan_embedder(rows, model__base=base, lora__dropout=0.1, train__save_every=2, **in_context))
    unbroken = weights_of(run.folder.adapter)
    forget_after(run, 2)
    assert_same_weights(weights_of(train(run).folder.adapter), unbroken, tolerance=0)
    rows_of_new_tokens = "base_model.model.embed_tokens.token_adapter.trainable_tokens_delta"
    moved = unbroken[rows_of_new_tokens] - weights_of(run.folder.initial_adapter)[rows_of_new_tokens]
    assert moved.abs().amax(dim=1).gt(1e-4).tolist() == [True] * 3


def test_gradient_caching_holds_one_micro_batch_and_repeats_its_dropout(plan_embedder, inline_jobs):
    ensure_initial_adapter((run := plan_embedder(lora__dropout=0.3)).adapter_job)
    model = PeftModel.from_pretrained(
        AutoModel.from_pretrained(run.base.folder), run.folder.initial_adapter, is_trainable=True
    )
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    batch = [SampledRow(Tokens([2, 5 + n, 3]), [Tokens([2, 20 + n, 3])], None, True, []) for n in range(8)]
    passes = []
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))

    def gradient(kept_tokens):
        torch.manual_seed(0)
        passes.clear()
        objective = Contrastive(
            PaddedTexts(model, "mean"), ContrastiveLoss(0.2, 0, [], True), ONE_RANK, 12, kept_tokens
        )
        parts = [torch.autograd.grad(term(), trained) for term in objective.terms(batch)]
        return sum(torch.cat([one.ravel() for one in part]) for part in parts)

    all_kept = gradient(kept_tokens=48)
    assert passes == [True] * 4
    torch.testing.assert_close(gradient(kept_tokens=0), all_kept)
    assert passes == [False] * 3 + [True] * 4
    assert all_kept.norm() > 0.01


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_pack_has_no_padding_and_a_decoders_has_a_shared_prefix_once(tmp_path, family):
    model = AutoModel.from_pretrained((save_encoder if family == "bert" else save_base)(tmp_path, family))
    texts = [Tokens([5, 6, 7, 8, 9]), Tokens([5, 6, 7, 4]), Tokens([9, 9, 8, 8]), Tokens([4])]
    packed, computed = PackedTexts.of(model, "mean"), []
    expected = torch.stack([vector_of(model, text.input_ids, "mean") for text in texts])
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    with packed.in_use():
        torch.testing.assert_close(packed.stage(texts)(), expected)
    assert computed == [14 if family == "bert" else 11]


def test_an_embedder_is_continued_at_another_rank_and_stacked_on(plan_embedder, train):
    first = train(plan_embedder(**SOFT))
    tokenizer = AutoTokenizer.from_pretrained(first.base.folder)

    def vector(adapter):
        model = PeftModel.from_pretrained(AutoModel.from_pretrained(first.base.folder), adapter)
        return vector_of(model, tokenizer.encode("apple 3"), "mean")

    for parent in ({"lora__continue_from": first.folder.root, "lora__rank": 8}, {"lora__stack_on": first.folder.root}):
        second = train(plan_embedder(**SOFT | parent))
        torch.testing.assert_close(vector(second.folder.initial_adapter), vector(first.folder.adapter))
    assert not torch.allclose(vector(first.folder.initial_adapter), vector(first.folder.adapter), atol=1e-3)


@pytest.mark.parametrize(
    "method", [{"lora__whole_modules": "all"}, {"model__quantization": "nf4"}, {"train__precision": "bf16"}]
)
def test_other_ways_to_train_learn_and_merge(plan_embedder, train, method):
    run = train(plan_embedder(topic_rows(8), **SOFT | method | {"train__max_steps": 8, "train__lr": 0.003}))
    losses = [step.loss for step in read_history(run.folder.history)]
    assert losses[-1] < losses[0] - 0.1
    assert not ensure_merged(run)
