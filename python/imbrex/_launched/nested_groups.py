"""Keeps a process group apart from one that a parent process has started, as `trl sft` does while it reads its flags.

Both would meet under the same keys of torchrun's store. A child could then find the address of another rank's parent,
and wait for ever.
"""

import inspect
import os
from functools import wraps
from typing import Any

from imbrex_run import environment
from torch import distributed
from torch.distributed.rendezvous import rendezvous


def install() -> None:
    stock_start, depth = distributed.init_process_group, int(os.environ.get(environment.GROUPS, "0"))

    @wraps(stock_start)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock_start).bind(*args, **kwargs).arguments
        os.environ[environment.GROUPS] = str(depth + 1)
        if depth and given.get("store") is None and given.get("init_method") in (None, "env://"):
            meeting = rendezvous("env://", given.get("rank", -1), given.get("world_size", -1))
            store, rank, size = next(meeting)
            store = distributed.PrefixStore(f"imbrex/{depth}", store)  # type: ignore[attr-defined]
            given |= {"init_method": None, "store": store, "rank": rank, "world_size": size}
        return stock_start(**given)

    distributed.init_process_group = init_process_group
