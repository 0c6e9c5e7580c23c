"""The switch between each fused op and its composition from simple ops."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

fusion_enabled = ContextVar("fusion_enabled", default=True)


@contextmanager
def unfused() -> Iterator[None]:
    """Run each fused op as its composition, in this thread. The results are the same."""
    with fusion_enabled.set(False):
        yield
