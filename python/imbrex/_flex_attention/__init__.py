"""Runs `flex_attention` on CPUs, by compiling its `score_mod` into the attention kernel."""
