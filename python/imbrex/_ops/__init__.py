"""The operators of `torch.ops.imbrex`, each with its gradient. They take float32 CPU tensors."""
