"""Implements `imbrex.check`, which compares an optimised training step with stock PyTorch's."""
