"""Caching for the per-call work that depends only on options and sizes."""

import functools
import inspect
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


def memoize_parser(*int_arguments: str) -> Callable[[Function], Function]:
    """`memoize` for a function that must refuse `(2.0, 2.0)`, which as a key equals `(2, 2)`."""

    def decorate(function: Function) -> Function:
        cached, names = memoize(function), list(inspect.signature(function).parameters)
        positions = tuple(map(names.index, int_arguments))

        @functools.wraps(function)
        def wrapper(*args: Any) -> Any:
            for position in positions:
                if type(args[position]) is tuple:
                    for item in args[position]:
                        if type(item) is not int:
                            return function(*args)
            return cached(*args)

        return cast(Function, wrapper)

    return decorate
