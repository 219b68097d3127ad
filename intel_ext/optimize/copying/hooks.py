"""A copy has the very hooks of its original, and their handles remove them from both."""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

from torch.utils.hooks import RemovableHandle

from ...inspection.reach import hook_tables

Table = dict[int, Any]


def share(owners: Iterable[Any], memo: dict[int, Any]) -> list[Table]:
    """Copies the tables and not the hooks, whose objects are their owners' to read afterwards."""
    tables = [table for owner in owners for table in hook_tables(owner).values()]
    memo.update((id(table), table.copy()) for table in tables)
    return tables


def extend_handles(tables: list[Table], memo: dict[int, Any]) -> None:
    """A handle that the model holds itself, as a lazy module does, was copied and is left alone."""
    copies = {id(table): memo[id(table)] for table in tables if table}
    if not copies:
        return
    # A table does not know its handles, so they are looked for.
    for handle in gc.get_referrers(RemovableHandle, *RemovableHandle.__subclasses__()):
        if issubclass(type(handle), RemovableHandle) and id(handle) not in memo:
            live = [ref for ref in handle.extra_dict_ref if ref() is not None]
            known = [id(ref()) for ref in (handle.hooks_dict_ref, *live)]
            added = [weakref.ref(copies[key]) for key in known if key in copies]
            handle.extra_dict_ref = (*live, *added)
