"""Rewrites existing models in place."""

from ._plan import Change, ConversionWarning, changes
from .fusion import fuse
from .recipes import antialias

__all__ = ["Change", "ConversionWarning", "antialias", "changes", "fuse"]
