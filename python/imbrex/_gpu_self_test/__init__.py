"""This program tries one family of kernels on a GPU. `_runtime/gpu/self_test.py` starts it as a child process."""
