"""Loads the native library, and keeps its settings and the memory that results come from."""
