"""Holds a file for each operator: the stock calls that it takes, when that pays, its shapes and its gradient."""

from imbrex._ops import (
    activation,
    arithmetic,
    attention,
    convolution,
    dropout,
    embedding,
    formula,
    grouped_mm,
    linear,
    loss,
    matmul,
    matmul_into,
    norm,
    patch_embedding,
    softmax,
)

__all__ = [
    "activation",
    "arithmetic",
    "attention",
    "convolution",
    "dropout",
    "embedding",
    "formula",
    "grouped_mm",
    "linear",
    "loss",
    "matmul",
    "matmul_into",
    "norm",
    "patch_embedding",
    "softmax",
]
