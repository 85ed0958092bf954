"""Tiny tokenizers and models of real architectures, and rows to train them on."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from regraft.config.schema.evaluation import metric_name
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.results import Outcome

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CORPUS = [
    "Answer: yes",
    "Answer: no",
    "is it an even number? odd\n",
    "user assistant system",
    "the quick brown fox",
] * 9
COLOURS = ["red", "green", "blue"]
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
ATTENTION = {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 4096}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DEEPSEEK = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    **EXPERTS,
}


def byte_tokenizer(chat_template=CHATML):
    """Like SmolLM2's: byte-level BPE without a BOS, whose pad token is its stop token."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(CORPUS, trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet))
    eos = "<|im_end|>" if chat_template else "<|endoftext|>"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=eos, pad_token=eos, chat_template=chat_template
    )


def sentencepiece_tokenizer():
    """Like Llama 2's: it puts a BOS and a space before every text."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in range(10, 127)]
    core.train_from_iterator(CORPUS, trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def save_base(folder, family="llama", tokenizer=None, padding=0, **settings):
    tokenizer = tokenizer or byte_tokenizer()
    shape = {"gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4}, "mamba": SHAPE}.get(family, SHAPE | ATTENTION)
    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    sizes = {"vocab_size": len(tokenizer) + padding, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(family, **shape | ids | sizes | settings)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def parity_rows(count, start=0):
    """Prompts and answers of unequal lengths."""
    return [
        {"prompt": f"is {n}{' really' * (n % 3)} even?\n", "completion": "no, odd" if n % 2 else "yes"}
        for n in range(start, start + count)
    ]


def colour_rows(count, start=0):
    """The text's last letter gives its label."""
    return [{"text": f"item {n} {'abc'[n % 3]}", "label": COLOURS[n % 3]} for n in range(start, start + count)]


def chat(*contents, **extras):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)], **extras}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def outcome(number, **fields):
    names = {"row_id": f"{number:05}", "group": str(number), "prompt": str(number)}
    return Outcome(**names | {"loss_sum": 1.0, "label_tokens": 1, "label_bytes": 1} | fields)


def scored(outcomes, metric):
    scores = find_metric(metric).row_scores(outcomes)
    return [
        row.model_copy(update={"scores": {metric_name(metric): s}}) for row, s in zip(outcomes, scores, strict=True)
    ]
