"""Keeps fused results in the layout that stock's would have, wherever that could show."""

from typing import Any

from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from imbrex._graph.rules import replacements
from imbrex._graph.rules.nodes import example, is_barrier, is_tensor, name_of

IS_FUSED = "imbrex_fused"  # It marks the metadata of a result whose operands were not all row-major.


def _ignores_layout(user: Node) -> bool:
    name = name_of(user)
    return name in ("contiguous", "reshape") or (
        name in ("transpose", "permute") and all(map(_ignores_layout, user.users))
    )


def is_private(node: Node) -> bool:
    """Says whether nothing can edit an attention's query, key, value or result, or tell its result's layout."""
    nodes = list(node.graph.nodes)

    def storages(some: list[Any]) -> set[StorageWeakRef]:
        return {StorageWeakRef(example(one).untyped_storage()) for one in some if is_tensor(one)}

    outside = storages([n for n in nodes if n.op == "placeholder"] + nodes[-1].all_input_nodes)
    is_shared = storages([node, *node.args[:3], *map(node.kwargs.get, ("query", "key", "value"))]) & outside
    return not is_shared and all(map(_ignores_layout, node.users)) and not any(is_barrier(n) for n in nodes if n > node)


def restore_layouts(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.meta.get(IS_FUSED) and not all(map(_ignores_layout, node.users)):
            with graph.inserting_after(node):
                laid_out = graph.call_function(replacements.in_order, (node, example(node).dim_order()))
            laid_out.meta["example_value"] = example(node)
            node.replace_all_uses_with(laid_out, delete_user_cb=lambda user, laid_out=laid_out: user is not laid_out)
