"""IPEX's `cpu.runtime`: running models on chosen cores."""

from ..compat.pinning import CPUPool, get_core_list_of_node_id, is_runtime_ext_enabled, pin
from ..compat.streams import MultiStreamModule, MultiStreamModuleHint
from ..compat.tasks import Task

__all__ = [
    "CPUPool",
    "MultiStreamModule",
    "MultiStreamModuleHint",
    "Task",
    "get_core_list_of_node_id",
    "is_runtime_ext_enabled",
    "pin",
]
