"""Fuses the large element-wise calls inside other libraries' autograd.Functions, such as a chunked loss.

Such a loss multiplies a chunk of logits, and then makes dozens of passes over it. Here each call on that product only
extends a formula, and returns a tensor that is not yet filled. A reduction or a copy then takes one pass. Any other
large call that has a rule is evaluated at once, with the same bits, into memory from the pool.

All of this needs `fuse_loss`, since code that takes a tensor's memory behind PyTorch's back cannot always be foreseen.
The exception is a function that `sealed.py` shows to call no such code.
"""
