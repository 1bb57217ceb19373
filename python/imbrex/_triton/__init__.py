"""Compiles Triton kernels to C++ and runs them on CPUs. `backend.py` lists the stages in order."""
