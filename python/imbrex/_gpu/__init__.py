"""CUDA devices, and the simulator that stands in for one on CPU tensors."""
