"""Every `import triton` loads this part of imbrex, through the entry point `triton.backends`.

So it imports neither imbrex nor PyTorch until it is chosen, and must load in any release of Triton.
"""
