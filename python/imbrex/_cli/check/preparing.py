"""Sets a loaded model up as the command's flags say, and tells the user what is checked."""

import argparse
from typing import Any

from torch import Tensor

from imbrex._cli.activation_checkpointing import enable_checkpointing


def as_used(model: Any, args: argparse.Namespace) -> Any:
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    if args.checkpointing:
        enable_checkpointing(model)
    if args.lora:
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(r=args.lora, target_modules="all-linear"), model)
        for weight in model.parameters():  # `get_peft_model` keeps a 16-bit model's adapters in float32 too.
            if weight.requires_grad:
                weight.data = weight.data.float()
    return model


def announce(model: Any, batch: dict[str, Any], args: argparse.Namespace, *notes: str) -> None:
    shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in batch.items() if isinstance(value, Tensor))
    print(f"{type(model).__name__} on {f'{args.texts}, as' if args.texts else 'random'} {shapes}")
    print(*filter(None, notes), "", sep="\n", flush=True)
