"""Lists the models that `--model` knows by name."""

from typing import NamedTuple


class Preset(NamedTuple):
    width: int
    layers: int
    heads: int
    inner_width: int


DEFAULT = "mini"
PRESETS = {
    DEFAULT: Preset(128, 4, 4, 256),
    "vit-tiny": Preset(192, 12, 3, 768),
    "vit-small": Preset(384, 12, 6, 1536),
    "vit-base": Preset(768, 12, 12, 3072),
}
