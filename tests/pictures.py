"""Tiny image models with their real processors, rows about drawn images, and plain transformers' view of both."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from families import QWEN3_5, QWEN3_VISION, QWEN_VISION, VISION, sections
from templates import source
from tiny import ATTENTION, CORPUS, SHAPE

_OF_IDEFICS = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
_OF_IDEFICS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_OF_QWEN = ["<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_OF_GEMMA = ["<start_of_turn>", "<end_of_turn>", "<image_soft_token>", "<start_of_image>", "<end_of_image>", "<bos>"]
_TWO_BLOCKS = VISION | {"num_hidden_layers": 2, "patch_size": 4, "initializer_range": 0.2}
_PATCHES = {"patch_size": 4, "depth": 2, "initializer_range": 0.2}
_TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 16}}
_AREA = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 48 * 48}}
_LLAMA = {"model_type": "llama"}


def _qwen(template, text, vision):
    return _OF_QWEN, template, text, vision | _PATCHES, "Qwen2VL", _AREA, {}


MODELS = {
    "idefics3": (_OF_IDEFICS, "smolvlm", _LLAMA, _TWO_BLOCKS, "Idefics3", _TILES, {"image_seq_len": 4}),
    "smolvlm": (_OF_IDEFICS, "smolvlm", _LLAMA, _TWO_BLOCKS, "SmolVLM", _TILES, {"image_seq_len": 4}),
    "idefics2": (
        *(_OF_IDEFICS, "idefics2", {"model_type": "mistral"}, _TWO_BLOCKS, "Idefics2"),
        *({"size": {"shortest_edge": 8, "longest_edge": 16}}, {"image_seq_len": 3}),
    ),
    "qwen2_vl": _qwen("qwen2_5_vl", sections(2, 1, 1), {"embed_dim": 32, "hidden_size": 32, "num_heads": 2}),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl", sections(2, 1, 1), QWEN_VISION | {"fullatt_block_indexes": [1], "window_size": 16}
    ),
    "qwen3_vl": _qwen("qwen3_vl", sections(2, 1, 1), QWEN3_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": _qwen("qwen3_vl", QWEN3_5, QWEN3_VISION),
    "gemma3": (
        *(_OF_GEMMA, "gemma3", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}),
        *(_TWO_BLOCKS | {"vision_use_head": False}, "Gemma3", {"size": {"height": 16, "width": 16}}),
        {"image_seq_length": 4},
    ),
    "llava": (
        *(["<s>", "</s>", "<image>"], "llava_next", _LLAMA, _TWO_BLOCKS | {"model_type": "clip_vision_model"}, "CLIP"),
        {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}},
        {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    ),
}
"""By `model_type`: tokens, chat template, text and vision configs, image processor, its settings, the processor's."""
FOUR_FAMILIES = ["idefics3", "qwen2_5_vl", "gemma3", "llava"]


def _tokenizer(special, template):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, corpus = pre_tokenizers.ByteLevel.alphabet(), [*CORPUS, "a\n\n\n" * 9]
    core.train_from_iterator(corpus, trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet))
    names = dict(zip(["image_token", "boi_token", "eoi_token"], special[2:], strict=False))
    more = {"bos_token": "<bos>", "model_specific_special_tokens": names} if template == "gemma3" else {}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=special[1], pad_token=special[0], chat_template=source(template), **more
    )


def save_image_model(folder, model_type):
    special, template, text, vision, processor, of_images, of_the_processor = MODELS[model_type]
    tokenizer = _tokenizer(special, template)
    ids = {"bos_token_id": None, "pad_token_id": 0, "eos_token_id": 1, "vocab_size": len(tokenizer) + 16}
    settings = {"text_config": SHAPE | ATTENTION | ids | {"initializer_range": 0.1} | text, "vision_config": vision}
    if model_type == "gemma3":
        settings |= {"image_token_index": 2, "boi_token_index": 3, "eoi_token_index": 4, "mm_tokens_per_image": 4}
    elif special == _OF_QWEN:
        settings |= {"image_token_id": 2, "vision_start_token_id": 3, "vision_end_token_id": 4, "video_token_id": 5}
    else:
        settings |= {"image_token_index" if model_type == "llava" else "image_token_id": 2, "pad_token_id": 0}
    if model_type == "idefics2":
        sizes = {"hidden_size": 32, "resampler_n_latents": 3, "resampler_depth": 1, "resampler_n_heads": 4}
        settings["perceiver_config"] = sizes | {"resampler_head_dim": 8, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():  # A new one is zero, or so small that an image would hardly count.
        if weight.ndim > 1 and ("projector" in name or "connector" in name or "merger" in name):
            weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**of_images).save_pretrained(folder)
    if model_type == "qwen2_5_vl":  # as its published files have it
        saved = json.loads((file := folder / "preprocessor_config.json").read_text())
        file.write_text(
            json.dumps(saved | dict(zip(["min_pixels", "max_pixels"], _AREA["size"].values(), strict=True)))
        )
    (folder / "processor_config.json").write_text(json.dumps(of_the_processor))
    return folder


def image_model(tmp_path_factory, model_type="idefics3"):
    """It is made once."""
    folder = tmp_path_factory.getbasetemp() / f"image-model-{model_type}"
    return folder if folder.exists() else save_image_model(folder, model_type)


class _QwenWithoutVideos(transformers.Qwen2VLProcessor):
    """The real one, whose part for videos needs torchvision."""

    def check_argument_for_proper_class(self, argument_name, argument):
        return None


def processor_of(folder):
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    if not model_type.startswith(("qwen", "smolvlm")):
        return transformers.AutoProcessor.from_pretrained(folder)
    parts = transformers.AutoImageProcessor.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    if model_type == "smolvlm":
        return transformers.Idefics3Processor(*parts, image_seq_len=4, chat_template=parts[1].chat_template)
    return _QwenWithoutVideos(*parts, chat_template=parts[1].chat_template)


def drawn(number, size=(16, 12)):
    blocks = np.random.RandomState(number).randint(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def as_bytes(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(as_bytes(image)).decode()}"


def saved(number, size=(16, 12), folder="pictures"):
    """Its path, from the working folder."""
    Path(folder).mkdir(exist_ok=True)
    drawn(number, size).save(path := Path(folder, f"{number}.png"))
    return str(path)


def question_rows(images, questions=3, start=0):
    """The same questions about each image, with answers that depend on it."""
    return [
        {
            "image": saved(number),
            "question": f"is item {asked} even?",
            "answer": ("yes", "no, odd")[(number + asked) % 2],
        }
        for number in range(start, start + images)
        for asked in range(questions)
    ]


def mixed_rows():
    """With one image, two, and none, and of several sizes."""
    wide, tall = saved(50, (40, 16)), saved(51, (16, 32))
    more = [([wide, tall], "which?"), ([tall, wide], "which?"), (tall, "and this?"), (None, "is 4 even?")]
    return question_rows(2) + [{"image": one, "question": asked, "answer": "red"} for one, asked in more]


TEMPLATES = {"data__images": "image", "data__prompt": "{question}", "data__completion": "{answer}"}


def own_inputs(processor, row, answer=None):
    """As a user of plain transformers makes them. With an answer and its end of turn, they have labels."""
    paths = [row["image"]] if isinstance(row["image"], str) else row["image"] or []
    messages = [
        {"role": "user", "content": [{"type": "image"}] * len(paths) + [{"type": "text", "text": row["question"]}]}
    ]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    images = [[Image.open(path) for path in paths]] if paths else None
    inputs = processor(text=[prompt], images=images, add_special_tokens=False, return_tensors="pt")
    if answer is None:
        return inputs
    messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
    whole, eos = processor.apply_chat_template(messages, tokenize=False), processor.tokenizer.eos_token
    text = prompt + whole.removeprefix(prompt).partition(eos)[0] + eos
    answered = processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
    answered["labels"] = answered["input_ids"].clone()
    answered["labels"][:, : inputs["input_ids"].shape[1]] = -100
    return answered


def summed_loss(model, inputs):
    logits, labels = model(**{name: one for name, one in inputs.items() if name != "labels"}).logits, inputs["labels"]
    return torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:], reduction="sum")


def own_model(folder, adapter=None, **options):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return (peft.PeftModel.from_pretrained(model, adapter, **options) if adapter else model).eval()


def own_answer(model, processor, row, max_new_tokens):
    inputs = own_inputs(processor, row)
    output = model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens, eos_token_id=1)
    written = output[0, inputs["input_ids"].shape[1] :].tolist()
    return processor.tokenizer.decode(written[: written.index(1)] if 1 in written else written)
