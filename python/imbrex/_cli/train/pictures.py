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


class Unreadable(Exception):
    """Its message is the cause."""


def _in_bytes(image: Image.Image) -> Image.Image:
    """`convert` would clip a 16-bit picture to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 1 if image.mode == "F" and values.max() <= 1 else 255 if image.mode == "F" else 65535
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _in_colour(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _in_bytes(image)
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
            pixels = np.array(_in_colour(image).resize((side, side), Image.Resampling.BILINEAR))
    except UnidentifiedImageError:
        raise Unreadable("it is in no format that can be read") from None
    except Exception as error:  # each decoder has its own kinds
        raise Unreadable(getattr(error, "strerror", None) or str(error) or type(error).__name__) from error
    return torch.from_numpy(pixels).permute(2, 0, 1)
