"""Reads a picture as a viewer would show it."""

import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

# The list includes formats that Pillow cannot read, so that such files are reported and not passed over.
SUFFIXES = frozenset("jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm pnm avif jp2 heic heif jxl".split())  # noqa: SIM905

# A file is read only in these formats, whatever its name says. Some of Pillow's others would start a program on it.
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000"

_USUAL_WHITES = 255, 4095, 65535


class Unreadable(Exception):
    """Reports a picture that cannot be read. Its message is the cause."""

    @property
    def is_systems_fault(self) -> bool:
        """Says whether the reading failed for a reason other than what the file holds."""
        return isinstance(self.__cause__, MemoryError) or getattr(self.__cause__, "errno", None) is not None


def _white(mode: str, is_tiff: bool, brightest: float) -> float:
    """Returns the value of white. 16 bits have a fixed range, and other types get the smallest usual one that fits."""
    if mode.startswith("I;16") or (mode == "I" and not is_tiff):
        return 65535
    if mode == "F":  # Filters leave values a little over white.
        return next((white for white in (1, *_USUAL_WHITES) if brightest <= 1.5 * white), brightest)
    return next((white for white in _USUAL_WHITES if brightest <= white), brightest)


def _in_bytes(image: Image.Image, is_tiff: bool) -> Image.Image:
    """Scales a 16-bit or floating-point picture to bytes. Pillow's `convert` would clip it to white."""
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
    """Sets Pillow up before the threads start, and hides its warnings about pictures that it can read all the same."""
    Image.init()
    warnings.filterwarnings("ignore", module=r"PIL\.")


def read(path: Path, side: int) -> Tensor:
    """Returns a picture as three channels of bytes, stretched to a square."""
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as file:
            file.draft(None, (2 * side, 2 * side))  # A JPEG can be decoded at a fraction of its size.
            file.load()
            image: Image.Image = file
            with suppress(Exception):  # A damaged EXIF block does not spoil the picture.
                image = ImageOps.exif_transpose(file)
            image = _in_colour(image, file.format == "TIFF")
            pixels = np.array(image.resize((side, side), Image.Resampling.BILINEAR))
    except UnidentifiedImageError:
        raise Unreadable("it is in no format that can be read") from None
    except Exception as error:  # Each decoder raises its own kinds.
        raise Unreadable(getattr(error, "strerror", None) or str(error) or type(error).__name__) from error
    return torch.from_numpy(pixels).permute(2, 0, 1)
