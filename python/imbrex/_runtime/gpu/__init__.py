"""Selects a GPU for the native library, and decides which kernels may run on it."""
