"""Turns a graph into plans, so that each of its passes is one native call.

    graph --(run once on fake tensors)--> steps over buffers --(drop dead steps)--> native.Plan

`symbols` makes the fake tensors, whose sizes are variables. `recorder` notes what each operator launches on them, and
`stock_operators` gives it our kernels for the few stock operators that graphs keep. `recording` runs the graph and then
autograd under that recorder, so shapes and gradients come from the same code as in eager mode. `writer` hands the steps
to C++, and `planned` runs them under one autograd node. docs/internals/plans.md has an example.
"""
