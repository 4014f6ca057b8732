"""Lets `torch.fx` trace through models that call the public functions."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

Result = TypeVar("Result")


def record(function: Callable[..., Result], arguments: dict[str, Any]) -> Result:
    """One node for a call whose first argument is a proxy, which has no shape to check.

    `torch.fx.wrap` would cover only calls made from the module that registers the name.
    """
    (_, proxy), *others = arguments.items()
    return cast(
        Result, proxy.tracer.create_proxy("call_function", function, (proxy,), dict(others))
    )
