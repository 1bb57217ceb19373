"""Makes a model whose adapters PEFT has merged save at full width, so that it loads without imbrex.

Merging into a quantised layer does that by itself. This is for adapters on other weights alone, such as experts.
"""

from functools import wraps
from typing import Any

from imbrex._quantize.layer import quantized_layers


def connect(tuners: Any) -> None:
    stock = tuners.BaseTuner.merge_and_unload

    @wraps(stock)
    def merge_and_unload(*args: Any, **kwargs: Any) -> Any:
        model = stock(*args, **kwargs)
        for layer in quantized_layers(model):
            layer.quantized_group.has_widened = True
        return model

    tuners.BaseTuner.merge_and_unload = merge_and_unload
