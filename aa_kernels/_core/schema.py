"""Maps signatures with option groups such as `Blur` onto flat operator schemas."""

from collections.abc import Sequence
from typing import Any

from .geometry import Axes, Blur, Conv, Pool

GROUPS: dict[str, tuple[type[Any], tuple[str, ...]]] = {
    "Blur": (Blur, ("float[]", "float[]", "int[]", "int[]", "str")),
    "Axes": (Axes, ("float[]", "int[]", "int[]", "str")),
    "Pool": (Pool, ("int[]", "int[]")),
    "Conv": (Conv, ("int[]", "int[]", "int[]", "int", "str")),
}


class Schema:
    """Parsed from text such as `blur(Tensor x, Blur blur) -> Tensor`, with tensors first."""

    def __init__(self, signature: str) -> None:
        head, returns = signature.split(" -> ")
        self.name, arguments = head.rstrip(")").split("(")
        typed_names = [argument.split() for argument in f"{arguments}, str backend".split(",")]
        self.types = [kind for kind, _ in typed_names]
        self.tensor_count = sum(kind.startswith("Tensor") for kind in self.types)
        flat = []
        for kind, name in typed_names:
            if kind in GROUPS:
                group, kinds = GROUPS[kind]
                flat += [f"{k} {name}_{f}" for k, f in zip(kinds, group._fields, strict=True)]
            else:
                flat.append(f"{kind} {name}")
        self.text = f"{self.name}({', '.join(flat)}) -> {returns}"

    def flatten(self, args: Sequence[Any]) -> list[Any]:
        flat: list[Any] = []
        for kind, value in zip(self.types, args, strict=True):
            flat.extend(value if kind in GROUPS else (value,))
        return flat

    def unflatten(self, flat: Sequence[Any]) -> list[Any]:
        values = (tuple(value) if isinstance(value, list) else value for value in flat)
        args = []
        for kind in self.types:
            if kind in GROUPS:
                group, kinds = GROUPS[kind]
                args.append(group(*[next(values) for _ in kinds]))
            else:
                args.append(next(values))
        return args
