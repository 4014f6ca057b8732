"""The record of a conversion in a state_dict: an empty buffer on each converted layer.

Its name spells the recipe and the options that are not defaults, so no cast, average or file
format can alter it, and a model without it names it as an unexpected key:

    layer2.0.conv1.aa_kernels_restore(gfc,placement=after,taps=(0_25,0_5,0_25))

A dot would split the key, so numbers have an underscore. Checkpoints hold these names and pickled
models hold `check_records`: neither may change.
"""

import ast
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

PREFIX = "aa_kernels_restore("


def record_name(method: str, options: Mapping[str, Any]) -> str:
    parts = [method, *(f"{name}={value!r}" for name, value in sorted(options.items()))]
    return PREFIX + re.sub("[ ']", "", ",".join(parts)).replace(".", "_") + ")"


def parse_record(name: str) -> tuple[str, dict[str, Any]]:
    quoted = re.sub(r"\b(?!True|False|None)([a-z]\w*)\b(?![=(])", r"'\1'", name)
    try:
        call: Any = ast.parse(re.sub(r"(?<=\d)_(?=\d)", ".", quoted), mode="eval").body
        (method,) = map(ast.literal_eval, call.args)
        return method, {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        raise ValueError(f"state_dict has a damaged record of a conversion: {name!r}") from None


def records_in(keys: Iterable[str]) -> list[tuple[str, str]]:
    """The layer's name and the record's name, for each key that is a record."""
    parts = (key.rpartition(".") for key in keys)
    return [(layer, name) for layer, _, name in parts if name.startswith(PREFIX)]


def add_record(layer: nn.Module, name: str, like: Tensor) -> None:
    layer.register_buffer(name, torch.empty(0, dtype=like.dtype, device=like.device))
    check_on_load(layer)


def check_on_load(module: nn.Module) -> None:
    hooks = module._load_state_dict_pre_hooks.values()
    if not any(getattr(hook, "hook", None) is check_records for hook in hooks):
        module.register_load_state_dict_pre_hook(check_records)


def check_records(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Refuses a checkpoint of another conversion, before anything in `module` is overwritten."""
    keys = [_unwrapped(key.removeprefix(prefix)) for key in state if key.startswith(prefix)]
    if saved := set(records_in(keys)):
        _compare(module, saved, {key.rpartition(".")[0] for key in keys}, prefix)
    for name, record in module._buffers.items():
        if name.startswith(PREFIX) and record is not None:
            # With assign=True this becomes the buffer, which must not stay on the meta device.
            loaded = next((each for each in state.values() if isinstance(each, Tensor)), None)
            device = record.device if not record.is_meta else getattr(loaded, "device", "cpu")
            state.setdefault(prefix + name, torch.empty_like(record, device=device))


def _compare(
    module: nn.Module, saved: set[tuple[str, str]], saved_layers: set[str], prefix: str
) -> None:
    layers = {_unwrapped(n): each for n, each in module.named_modules(remove_duplicate=False)}
    own = set(records_in(_unwrapped(n) for n, _ in module.named_buffers(remove_duplicate=False)))
    for layer, _ in sorted(own ^ saved):
        # With strict=False, either side may lack a layer altogether.
        if layer in layers and (layer in saved_layers or not layers[layer]._parameters):
            theirs, ours = (
                " and ".join(n[len(PREFIX) - 1 :] for at, n in sorted(side) if at == layer)
                or "not converted"
                for side in (saved, own)
            )
            raise RuntimeError(
                f"the checkpoint was converted differently: {prefix + layer or 'the model'} is "
                f"{theirs} there, and {ours} here. Call aa.restore(model, state_dict) on a "
                f"fresh model, or drop the keys with {PREFIX[:-1]!r} to take only the weights"
            )


def _unwrapped(key: str) -> str:
    """PyTorch's wrappers, such as `_checkpoint_wrapped_module`, come and go in a state_dict."""
    return ".".join(part for part in key.split(".") if not re.fullmatch(r"_\w*_mod(ule)?", part))
