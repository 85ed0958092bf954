"""Tiny embedders of real architectures, rows for them, and their loss as a textbook would compute it."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tiny import SHAPE, write_jsonl

TOPICS = ["apple", "river", "stone", "cloud", "tiger", "piano", "glass", "wheat"]
LIMIT = 48


def wordpiece_tokenizer(lowercase=True):
    letters = "abcdefghijklmnopqrstuvwxyzABC0123456789"
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *letters, *":?.", *(f"##{letter}" for letter in letters), *TOPICS]
    core = Tokenizer(models.WordPiece({token: number for number, token in enumerate(tokens)}, unk_token="[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(lowercase=lowercase), pre_tokenizers.Whitespace()
    core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    core.enable_truncation(7)  # Published tokenizers often carry settings from their last use.
    core.enable_padding(length=7, pad_id=1, pad_token="[PAD]")
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "pad", "cls", "sep")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=64, **special)


def save_encoder(folder, family="bert", kind=transformers.AutoModel, tokenizer=None):
    tokenizer = tokenizer or wordpiece_tokenizer()
    shape = {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 4} if family == "distilbert" else SHAPE
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 70, "initializer_range": 0.2, "pad_token_id": 1}
    window = {"local_attention": 16, "global_attn_every_n_layers": 2} if family == "modernbert" else {}
    torch.manual_seed(0)
    kind.from_config(transformers.AutoConfig.for_model(family, **shape | sizes | window)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_sentence_model(folder, pooling="mean", normalize=True, include_prompt=True, tokenizer=None, **settings):
    """Written by sentence-transformers itself."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(str(save_encoder(folder, tokenizer=tokenizer)), max_seq_length=LIMIT)
    parts = [body, modules.Pooling(32, pooling, include_prompt), *[modules.Normalize()] * normalize]
    SentenceTransformer(modules=parts, **settings).save(str(folder), create_model_card=False)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def topic_rows(count, start=0):
    """A query names one topic, and its passage the next, so the pairing has to be learnt. Lengths differ."""
    return [
        {"query": f"{TOPICS[n % 8]} {n}{' b' * (n % 3)}", "positive": f"on {TOPICS[(n + 1) % 8]}{' c' * (n % 8)}"}
        for n in range(start, start + count)
    ]


def flag_rows(count, **extras):
    return [
        {
            "query": f"q {n} {TOPICS[n % 8]}",
            "pos": [f"yes {n}"],
            "neg": [f"no {n}{' a' * k}" for k in range(3)],
            **extras,
        }
        for n in range(count)
    ]


def write_beir(folder, documents, queries, **splits):
    write_jsonl(folder / "corpus.jsonl", [{"_id": name, "title": "", "text": text} for name, text in documents.items()])
    write_jsonl(folder / "queries.jsonl", [{"_id": name, "text": text} for name, text in queries.items()])
    (folder / "qrels").mkdir(exist_ok=True)
    for split, lines in splits.items():
        table = [("query-id", "corpus-id", "score"), *lines]
        (folder / "qrels" / f"{split}.tsv").write_text("".join("\t".join(map(str, line)) + "\n" for line in table))
    return folder


def vector_of(model, input_ids, pooling):
    states = model(input_ids=torch.tensor([input_ids])).last_hidden_state[0]
    return states.mean(0) if pooling == "mean" else states[-1]


def textbook_loss(embed, rows, temperature=0.02, widths=(None,), distillation=1.0, shares=True):
    """Each row has `query`, one of `pos`, and perhaps `neg` and the teacher's scores."""
    groups = [[*row["pos"], *row.get("neg", [])] for row in rows]
    vectors = {text: embed(text) for row, group in zip(rows, groups, strict=True) for text in [row["query"], *group]}
    losses = []
    for width in widths:
        for row, group in zip(rows, groups, strict=True):

            def scores(texts, query=vectors[row["query"]][:width], width=width):
                return (
                    torch.stack([torch.cosine_similarity(query, vectors[one][:width], dim=0) for one in texts])
                    / temperature
                )

            answers = {other["pos"][0] for other in rows if other["query"] == row["query"]}
            others = {text for one in (groups if shares else [group]) for text in one} - answers
            losses.append(-scores([group[0], *others]).log_softmax(0)[0])
            if "pos_scores" in row:
                teacher = torch.tensor(row["pos_scores"] + row["neg_scores"]).softmax(0)
                losses[-1] = losses[-1] - distillation * (teacher * scores(group).log_softmax(0)).sum()
    return torch.stack(losses).mean()
