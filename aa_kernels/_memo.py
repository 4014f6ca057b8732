"""Caching for the per-call work that depends only on options and sizes."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_compiling

Function = TypeVar("Function", bound=Callable[..., Any])


def memoize(function: Function) -> Function:
    """Cache a pure function of positional arguments, except while it is being compiled."""
    cached = functools.lru_cache(maxsize=4096, typed=True)(function)

    @functools.wraps(function)
    def wrapper(*args: Any) -> Any:
        if not is_compiling():
            try:
                return cached(*args)
            except TypeError:
                pass  # A list or a symbolic size cannot be a key. A real TypeError recurs below.
        return function(*args)

    return cast(Function, wrapper)
