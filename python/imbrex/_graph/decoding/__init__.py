"""Runs the blocks that read a KV cache as plans. docs/internals/plans.md has the design.

`slots` makes room for the new tokens in a layer of Transformers' cache, and `stand_ins` lets a graph write there.
`decoder` chooses the graph for each call, and `sequence` holds what it knows of one cache.
`weight_periods` says how often kept weights are compared with their source.
"""
