"""Turns activation checkpointing on or off in a Transformers model."""

from typing import Any


def name_of_setting(model: Any) -> str:
    """Returns the new name where it exists, since Transformers 5.0 lacks it and 6 drops the old one."""
    return "activation_checkpointing" if hasattr(model, "activation_checkpointing_enable") else "gradient_checkpointing"


def enable_checkpointing(model: Any) -> None:
    getattr(model, f"{name_of_setting(model)}_enable")({"use_reentrant": False})


def disable_checkpointing(model: Any) -> None:
    getattr(model, f"{name_of_setting(model)}_disable")()
