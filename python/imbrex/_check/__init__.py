"""Implements `imbrex.check`, which compares a model's training or inference with stock PyTorch's."""
