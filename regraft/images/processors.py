"""A model's own processor, at the chosen size: an image's pixels, and the tokens that stand for it in a prompt.

Each family is one class here. The processor's files are read only when the first image needs them.
"""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar

import transformers
from PIL import Image

from regraft.errors import InputError, first_line
from regraft.images.files import ImageError, Size, as_viewed, content_of, size_of
from regraft.images.marks import MOST_IMAGE_TOKENS, image_token_id
from regraft.models.metadata import ImageFormat
from regraft.models.tokenizer import load_tokenizer
from regraft.records import digest, read_json_object

log = logging.getLogger(__name__)

_OF_IMAGES, _OF_THE_PROCESSOR = "preprocessor_config.json", "processor_config.json"
_KEPT = 4096
"""Of sizes and of images, whose tokens are remembered."""

Settings = dict[str, Any]


class ImageProcessor:
    """For a family whose encoder takes one size, as LLaVA's does."""

    attends_both_ways: ClassVar[bool] = False
    """Whether an image's tokens see each other, and not only the earlier ones."""
    has_grid_positions: ClassVar[bool] = False

    def __init__(self, folder: Path, chosen: ImageFormat | None, trust_remote_code: bool = False) -> None:
        """With nothing `chosen`, it is as the model's files have it."""
        self._folder, self.chosen, self._trusted = folder, chosen, trust_remote_code
        self._written, self._size_of = lru_cache(_KEPT)(self._write), lru_cache(_KEPT)(self._read_size)

    # Size

    def choose(self, column: str | None, image_size: int | None, smallest: int, largest: int) -> ImageFormat:
        """The last two are the longest sides of the training images."""
        if image_size:
            log.warning("This model's image encoder takes one size, so data.image_size changes nothing.")
        return ImageFormat(column=column)

    def _settings(self, chosen: ImageFormat) -> Settings:
        """Those of transformers' image processor."""
        return {}

    def save_settings(self, out: Path) -> None:
        """Into the copies of the processor's files. transformers has kept them in either."""
        if not _has_image_settings(out):
            self._of_images.save_pretrained(out)
        for path in (path for path in (out / _OF_IMAGES, out / _OF_THE_PROCESSOR) if path.is_file()):
            content = read_json_object(path)
            if path.name == _OF_IMAGES:
                content = self._as_chosen(content)
            elif "image_processor" in content:
                content["image_processor"] = self._as_chosen(content["image_processor"])
            path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def _as_chosen(self, saved: Settings) -> Settings:
        """Qwen's files also have the size under older names, which would win."""
        changes = self._settings(self.chosen) if self.chosen else {}
        return {key: one for key, one in saved.items() if not (changes and key.endswith("_pixels"))} | changes

    @cached_property
    def identity(self) -> str:
        """Of all that an image's pixels depend on."""
        settings = {key: value for key, value in self._of_images.to_dict().items() if not key.endswith("_class")}
        return digest(type(self._of_images).__name__, settings, self._shrinks_to)

    @property
    def _shrinks_to(self) -> int | None:
        """A processor that enlarges nothing cannot shrink either, so that is done for it."""
        return self.chosen.longest_side if self.chosen and self.chosen.keeps_own_size else None

    # Pixels

    def pixels(self, key: int) -> dict[str, Any]:
        """The inputs of the model's `get_image_features`, and perhaps others."""
        return dict(self._of_images([self.fitted(as_viewed(content_of(key)))], return_tensors="pt"))

    def own_inputs(self, text: str, images: Sequence[Image.Image]) -> dict[str, Any]:
        """As plain transformers would give them to the model. The text has a `placeholder` for each image."""
        fitted = list(map(self.fitted, images))
        return dict(self._whole(text=[text], images=[fitted], add_special_tokens=False, return_tensors="pt"))

    def fitted(self, image: Image.Image) -> Image.Image:
        size = self._within_the_limit(image.size)
        return image if size == image.size else image.resize(size, Image.Resampling.LANCZOS)

    def _within_the_limit(self, size: Size) -> Size:
        scale = min(1.0, (self._shrinks_to or math.inf) / max(size))
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))

    # Tokens

    @property
    def token_id(self) -> int:
        """The one whose places take an image's features."""
        return int(self.config.image_token_id)

    @cached_property
    def placeholder(self) -> str:
        """The token that a chat template writes for an image."""
        return self._spelt([self.token_id])

    @property
    def framed_placeholder(self) -> str:
        """All that a chat template writes for one."""
        return self.placeholder

    def token_ids(self, text: str, keys: Sequence[int], encode: Callable[[str], list[int]]) -> list[int]:
        """Of a text with a `placeholder` for each image. It is tokenised whole, as the processor does it."""
        first, *others = text.split(self.placeholder)
        if len(others) != len(keys):
            raise ImageError(
                f"has no place of its own in the prompt, which has {len(others)} for {len(keys)}. Use a chat template "
                "that writes each image, or task: completion"
            )
        written = [self._written(self._size_of(key)) for key in keys]
        ids = encode(
            self._joined(first + "".join(own + after for (own, _), after in zip(written, others, strict=True)))
        )
        numbers = [image_token_id(key, n) for key, (_, count) in zip(keys, written, strict=True) for n in range(count)]
        if ids.count(token_id := self.token_id) != len(numbers):
            raise ImageError("is in a prompt whose text spells the model's image token. Remove that text")
        in_order = iter(numbers)
        return [next(in_order) if token == token_id else token for token in ids]

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def grid(self, key: int) -> tuple[int, int]:
        """With `has_grid_positions`, the rows and the columns of an image's tokens."""
        raise NotImplementedError

    def _joined(self, text: str) -> str:
        return text

    def _read_size(self, key: int) -> Size:
        return self._within_the_limit(size_of(content_of(key)))

    def _write(self, size: Size) -> tuple[str, int]:
        """The text for any image of this size, and how many of its tokens take features."""
        try:
            ids = self.own_inputs(self.placeholder, [Image.new("RGB", size, "white")])["input_ids"][0].tolist()
        except ValueError as error:
            raise ImageError(f"does not suit this model: {first_line(error)}. Crop it") from None
        if not 0 < (count := ids.count(self.token_id)) <= MOST_IMAGE_TOKENS:
            raise ImageError(f"gets {count:,} tokens, and must get 1 to {MOST_IMAGE_TOKENS:,}. Set data.image_size")
        added_ids = self._tokenizer.added_tokens_decoder  # It is built anew on each reading.
        added = [at for at, token in enumerate(ids) if token in added_ids]
        # SentencePiece puts a space before a text, which the image does not have inside a prompt.
        return self._spelt(ids if self._spelt(ids[: added[0]]).strip(" ") else ids[added[0] :]), count

    def _spelt(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    # Files

    @cached_property
    def config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=self._trusted)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._folder, self._trusted)

    @cached_property
    def _whole(self) -> Any:
        whole = self._load(transformers.AutoProcessor)
        whole.image_processor = self._of_images
        return whole

    @cached_property
    def _of_images(self) -> Any:
        return type(self._as_saved).from_dict(self._as_chosen(self._as_saved.to_dict()))

    @cached_property
    def _as_saved(self) -> Any:
        return self._load(transformers.AutoImageProcessor)

    def _load(self, auto_class: Any) -> Any:
        try:
            return auto_class.from_pretrained(self._folder, trust_remote_code=self._trusted)
        except Exception as error:  # A damaged file can raise anything.
            raise InputError(
                f"Cannot load a processor for images from {self._folder}: {first_line(error)}. "
                f"Add the model's {_OF_IMAGES} and {_OF_THE_PROCESSOR}."
            ) from None


def _has_image_settings(folder: Path) -> bool:
    whole = folder / _OF_THE_PROCESSOR
    return (folder / _OF_IMAGES).is_file() or (whole.is_file() and "image_processor" in read_json_object(whole))


class Gemma3(ImageProcessor):
    attends_both_ways = True

    @cached_property
    def placeholder(self) -> str:
        return self._spelt([self.config.boi_token_index])


class Idefics3(ImageProcessor):
    """Also SmolVLM. Its processor scales every image to one length, up as well as down, and cuts it into tiles."""

    @property
    def _tile(self) -> int:
        return int(self._as_saved.max_image_size["longest_edge"])

    def choose(self, column: str | None, image_size: int | None, smallest: int, largest: int) -> ImageFormat:
        own_limit = self._as_saved.size["longest_edge"] if self._as_saved.do_image_splitting else self._tile
        side = min(image_size or own_limit, math.ceil(largest / self._tile) * self._tile)
        return ImageFormat(column=column, longest_side=side, keeps_own_size=smallest <= self._tile < side)

    def _settings(self, chosen: ImageFormat) -> Settings:
        side = chosen.longest_side or self._as_saved.size["longest_edge"]
        scaling = {"do_resize": not chosen.keeps_own_size, "size": {"longest_edge": side}}
        return scaling | {"do_image_splitting": side > self._tile}

    def save_settings(self, out: Path) -> None:
        super().save_settings(out)
        if not (out / _OF_THE_PROCESSOR).is_file():
            (out / _OF_THE_PROCESSOR).write_text(json.dumps({"image_seq_len": self._whole.image_seq_len}))

    @cached_property
    def _whole(self) -> Any:
        """SmolVLM's own class writes the same prompts, but needs torchvision for its videos."""
        vision = self.config.vision_config
        tokens_of_a_tile = (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        from transformers.models.idefics3 import Idefics3Processor

        return Idefics3Processor(self._of_images, self._tokenizer, tokens_of_a_tile)

    @cached_property
    def _as_saved(self) -> Any:
        if _has_image_settings(self._folder):
            return self._load(transformers.AutoImageProcessor)
        log.warning("%s has no %s, as m4 saves none. Its family's usual one is used.", self._folder, _OF_IMAGES)
        tile = self.config.vision_config.image_size
        sizes = {"max_image_size": {"longest_edge": tile}, "size": {"longest_edge": 4 * tile}}
        from transformers.models.idefics3 import Idefics3ImageProcessorPil

        return Idefics3ImageProcessorPil(**sizes)


class Idefics2(ImageProcessor):
    """Its processor can split every image into four and the whole, or none."""

    def choose(self, column: str | None, image_size: int | None, smallest: int, largest: int) -> ImageFormat:
        tile = self._as_saved.size["longest_edge"]
        may_split = self._as_saved.do_image_splitting and smallest > tile
        return ImageFormat(column=column, longest_side=min(image_size or 2 * tile, 2 * tile if may_split else tile))

    def _settings(self, chosen: ImageFormat) -> Settings:
        own = self._as_saved.size
        side = chosen.longest_side or own["longest_edge"]
        size = {name: min(side, own[name]) for name in ("shortest_edge", "longest_edge")}
        return {"size": size, "do_image_splitting": side > own["longest_edge"]}

    def _joined(self, text: str) -> str:
        """Neighbours share the token between them, and a word after an image gets a space."""
        boundary = self._whole.fake_image_token
        return re.sub(rf"{re.escape(boundary)}(?=[^\s<])", f"{boundary} ", text.replace(2 * boundary, boundary))


class QwenVl(ImageProcessor):
    """It keeps an image's resolution, up to an area. Its whole processor needs torchvision for videos."""

    has_grid_positions = True

    def choose(self, column: str | None, image_size: int | None, smallest: int, largest: int) -> ImageFormat:
        return ImageFormat(column=column, longest_side=image_size)

    def _settings(self, chosen: ImageFormat) -> Settings:
        if not chosen.longest_side:
            return {}
        area, least = chosen.longest_side**2, self._as_saved.size["shortest_edge"]
        return {"size": {"shortest_edge": min(least, area), "longest_edge": area}}

    @property
    def framed_placeholder(self) -> str:
        return self._spelt([self.config.vision_start_token_id, self.token_id, self.config.vision_end_token_id])

    def own_inputs(self, text: str, images: Sequence[Image.Image]) -> dict[str, Any]:
        pixels = dict(self._of_images(list(images), return_tensors="pt"))
        counts = iter((pixels["image_grid_thw"].prod(1) // self._of_images.merge_size**2).tolist())
        text = re.sub(re.escape(self.placeholder), lambda token: token[0] * next(counts), text)
        ids = self._tokenizer([text], add_special_tokens=False, return_tensors="pt")["input_ids"]
        return {"input_ids": ids, "mm_token_type_ids": (ids == self.token_id).long(), **pixels}

    def grid(self, key: int) -> tuple[int, int]:
        return self._grid_of(self._size_of(key))  # type: ignore[no-any-return]

    @cached_property
    def _grid_of(self) -> Callable[[Size], Any]:
        @lru_cache(_KEPT)
        def grid_of(size: Size) -> tuple[int, ...]:
            _, *patches = self._of_images([Image.new("RGB", size)], return_tensors="pt")["image_grid_thw"][0].tolist()
            return tuple(count // self._of_images.merge_size for count in patches)

        return grid_of


FAMILIES: dict[str, type[ImageProcessor]] = {
    "idefics2": Idefics2,
    **dict.fromkeys(["idefics3", "smolvlm"], Idefics3),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], QwenVl),
    "gemma3": Gemma3,
    "llava": ImageProcessor,
}
"""By a config's `model_type`."""
SMALL_IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def find_processor(folder: Path, chosen: ImageFormat | None, trust_remote_code: bool) -> ImageProcessor | None:
    """None for a model to which regraft cannot give images."""
    config = read_json_object(folder / "config.json") if (folder / "config.json").is_file() else {}
    family = FAMILIES.get(str(config.get("model_type")))
    return family(folder, chosen, trust_remote_code) if family else None


def require_processor(folder: Path, chosen: ImageFormat | None, trust_remote_code: bool, title: str) -> ImageProcessor:
    if not (processor := find_processor(folder, chosen, trust_remote_code)):
        raise InputError(
            f"The rows have images, but regraft cannot give any to {title}. Choose SmolVLM, Idefics 2 or 3, Qwen-VL, "
            f"Gemma 3 or LLaVA, such as {SMALL_IMAGE_MODEL}. To read the text alone, name its columns in data.prompt "
            "and data.completion, without data.images."
        )
    return processor
