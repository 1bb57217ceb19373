"""Takes calls over while an optimised module runs."""
