"""Rewrites existing models in place."""

from ._plan import Change, ConversionWarning, changes
from ._rebuilds import watch_rebuilds
from .adapting import adapt
from .fusion import fuse
from .recipes import antialias
from .restoring import restore
from .unfusing import unfuse

__all__ = [
    "Change",
    "ConversionWarning",
    "adapt",
    "antialias",
    "changes",
    "fuse",
    "restore",
    "unfuse",
]

watch_rebuilds()
