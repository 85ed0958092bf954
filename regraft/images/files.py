"""Reads an image as a viewer shows it, and keeps its file under a key that is made from its content."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from regraft.errors import RegraftError, first_line
from regraft.images.marks import KEY_DIGITS, mark_of
from regraft.records import write_into_cache
from regraft.system.encoding import MIB
from regraft.system.folders import home

MOST_PIXELS, MOST_BYTES = 64_000_000, 64 * MIB
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Of Pillow's others, some start a program, as PostScript does."""
_ON_ITS_SIDE = (5, 6, 7, 8)

Size = tuple[int, int]
"""Width and height."""


class ImageError(Exception):
    """Its message completes "the image …", and ends in a remedy."""


class HeldImage:
    """In memory for as long as anything refers to it, so that a server leaves no request's image on its disk."""

    def __init__(self, content: bytes) -> None:
        self.content, self.key = content, key_of(content)
        self.mark = mark_of(self.key)


_held = WeakValueDictionary[int, HeldImage]()


def hold(content: bytes) -> HeldImage:
    as_viewed(content)
    image = HeldImage(content)
    return _held.setdefault(image.key, image)


def is_held(key: int) -> bool:
    return key in _held


def key_of(content: bytes) -> int:
    return int(hashlib.sha256(content).hexdigest()[:KEY_DIGITS], 16)


def keep(content: bytes) -> int:
    """Copies it into the cache, so that its source may change during a run. Only a new one is decoded, as a test."""
    path = _path_of(key := key_of(content))
    kept = path.read_bytes() if path.is_file() else None
    if kept == content:
        path.touch()  # A cache entry's age counts from its last use.
        return key
    if kept and key_of(kept) == key:
        raise ImageError("has the same checksum as another one, which is very rare. Save it again in another format")
    as_viewed(content)
    write_into_cache(path, content)
    return key


def is_kept(key: int) -> bool:
    return _path_of(key).is_file()


def content_of(key: int) -> bytes:
    if held := _held.get(key):
        return held.content
    if not is_kept(key) or key_of(content := _path_of(key).read_bytes()) != key:
        raise RegraftError(f"The image {_path_of(key)} is missing or damaged. Run again, to copy it from the data.")
    return content


def _path_of(key: int) -> Path:
    return home("cache", "images") / f"{key:0{KEY_DIGITS}x}"


def size_of(content: bytes) -> Size:
    """As it is shown."""
    with _opened(content) as image:
        # Asked for EXIF that it has not met yet, a PNG decodes itself to look behind its pixels.
        has_exif = image.format != "PNG" or b"eXIf" in content or b"Raw profile" in content or b"XML:" in content
        is_turned = has_exif and image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
        turns_itself = image.format == "TIFF"  # Pillow gives its size as it is shown.
        return (image.height, image.width) if is_turned and not turns_itself else image.size


def as_viewed(content: bytes) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent. Of an animation, the first frame."""
    with _opened(content) as image:
        image.load()
        upright = _in_8_bits(ImageOps.exif_transpose(image))
        if upright.mode == "CMYK" and (profile := image.info.get("icc_profile")):
            upright = ImageCms.profileToProfile(upright, io.BytesIO(profile), _SRGB, outputMode="RGB") or upright
        if upright.has_transparency_data:
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return upright.convert("RGB")


_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly all of a 16-bit scan white."""
    if not image.mode.startswith(("I", "F")):
        return image
    white = 1.0 if image.mode == "F" else 2**16 - 1
    return Image.fromarray((np.asarray(image, np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8))


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    """Opening reads only the header."""
    too_large = ImageError(f"has more than {MOST_PIXELS:,} pixels. Shrink it")
    require_small(len(content))
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise ImageError(f"is in none of the formats {', '.join(FORMATS)}. Save it in one of them") from None
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # A damaged file can raise anything.
        raise ImageError(f"is broken ({first_line(error)}). Replace it") from None


def require_small(byte_count: int) -> None:
    if byte_count > MOST_BYTES:
        raise ImageError(f"is larger than {MOST_BYTES // MIB} MiB. Shrink it")


def encoded(image: Image.Image, kind: str) -> bytes:
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()
