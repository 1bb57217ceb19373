"""The native library, its targets and settings, and the memory that results come from."""
