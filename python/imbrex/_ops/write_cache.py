"""Writes new keys or values into a KV cache. It is the one step of a plan that may change an input."""

from torch import Tensor

from imbrex._dispatch.operator import operator
from imbrex._dispatch.run import Run


@operator("write_cache_(Tensor(a!) cache, Tensor states, SymInt end) -> ()", "write KV cache", is_call=False)
def write_cache_(run: Run, cache: Tensor, states: Tensor, end: int) -> None:
    """Both are [batch, heads, length, features]. The states go to the positions just before `end`."""
    count = states.shape[2]
    run("copy", input=states, out=cache.narrow(2, end - count, count))
