"""Runs the blocks that read a KV cache as plans. docs/generation.md has the design.

`slots` makes room for the new tokens in a layer of Transformers' cache, and `stand_ins` lets a graph write there.
`decoder` chooses the graph for each call, and `shortcut` spares most layers that choice. `sequence` holds what they
know of one cache. `weight_periods` says how often kept weights are compared with their source.
"""
