"""Reads a picture as a viewer would show it."""

import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

# Those that Pillow cannot read are here too, so that they are reported and not passed over.
SUFFIXES = frozenset("jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm pnm avif jp2 heic heif jxl".split())  # noqa: SIM905

# Whatever its name says. Of Pillow's others, some would start a program on the file.
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000"

_USUAL_WHITES = 255, 4095, 65535


class Unreadable(Exception):
    """Its message is the cause."""

    @property
    def is_systems_fault(self) -> bool:
        """Whether it failed for another reason than what the file holds."""
        return isinstance(self.__cause__, MemoryError) or getattr(self.__cause__, "errno", None) is not None


def _white(mode: str, is_tiff: bool, brightest: float) -> float:
    """16 bits have a range. Floats, and a TIFF's signed or wider integers, get the least usual one that fits."""
    if mode.startswith("I;16") or (mode == "I" and not is_tiff):
        return 65535
    if mode == "F":  # filters leave values a little over white
        return next((white for white in (1, *_USUAL_WHITES) if brightest <= 1.5 * white), brightest)
    return next((white for white in _USUAL_WHITES if brightest <= white), brightest)


def _in_bytes(image: Image.Image, is_tiff: bool) -> Image.Image:
    """`convert` would clip a 16-bit picture to white."""
    values = np.asarray(image, dtype=np.float32)
    white = _white(image.mode, is_tiff, values.max(where=np.isfinite(values), initial=0))
    return Image.fromarray((np.nan_to_num(values).clip(0, white) * (255 / white)).round().astype(np.uint8))


def _in_colour(image: Image.Image, is_tiff: bool) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _in_bytes(image, is_tiff)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def prepare_reading() -> None:
    """Before the threads start. Pillow warns of odd metadata and of large pictures, and then reads them."""
    Image.init()
    warnings.filterwarnings("ignore", module=r"PIL\.")


def read(path: Path, side: int) -> Tensor:
    """Three channels of bytes, stretched to a square."""
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as file:
            file.draft(None, (2 * side, 2 * side))  # a JPEG can be decoded at a fraction of its size
            file.load()
            image: Image.Image = file
            with suppress(Exception):  # a damaged EXIF block does not spoil the picture
                image = ImageOps.exif_transpose(file)
            image = _in_colour(image, file.format == "TIFF")
            pixels = np.array(image.resize((side, side), Image.Resampling.BILINEAR))
    except UnidentifiedImageError:
        raise Unreadable("it is in no format that can be read") from None
    except Exception as error:  # each decoder has its own kinds
        raise Unreadable(getattr(error, "strerror", None) or str(error) or type(error).__name__) from error
    return torch.from_numpy(pixels).permute(2, 0, 1)
