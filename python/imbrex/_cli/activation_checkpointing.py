"""Turns activation checkpointing on in a Transformers model."""

from typing import Any


def enable_checkpointing(model: Any) -> None:
    """Uses the method's new name where it exists, since Transformers 5.0 lacks it and 6 drops the old one."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
