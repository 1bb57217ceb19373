"""Implements `fuse_loss`: the output layer returns lazy logits, and the loss is computed without holding them all."""
