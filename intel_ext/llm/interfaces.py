"""What the tracer is told about transformers, for the models that `llm.optimize` returns."""

from transformers.cache_utils import DynamicCache

from ..capture.tracer.interfaces import Interfaces
from . import attention, hub_kernels


class Transformers(Interfaces):
    """Pickled models name this class."""

    recorded = attention.RECORDED
    unwrappers = attention.unwrappers() | hub_kernels.unwrappers()
    handed_on = {DynamicCache: frozenset({"update"})}  # noqa: RUF012  (a ClassVar, in the base)
