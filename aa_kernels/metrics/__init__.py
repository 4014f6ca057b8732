"""Where a model aliases, and how well it withstands shifts and corruptions."""

from ._audit import Audit, Site, audit
from ._corruption import ALEXNET_ERRORS, corruption_error, mean_corruption_error
from ._equivariance import equivariance
from ._plot import plot
from ._scores import Scores, evaluate, sweep

__all__ = [
    "ALEXNET_ERRORS",
    "Audit",
    "Scores",
    "Site",
    "audit",
    "corruption_error",
    "equivariance",
    "evaluate",
    "mean_corruption_error",
    "plot",
    "sweep",
]
