"""The layouts of routed experts' weights.

Ours are `gate_proj`, `up_proj` and `down_proj`, each [experts, outputs, inputs]. transformers fuses the first two as
`gate_up_proj`. Its files hold either those fused stacks, or one tensor for each expert and layer.
"""

import re
from collections.abc import Sequence

from easylaunch.hub.tensors import Tensor, Tensors, interleaved, joined, stacked
from easylaunch.models.family import Family

_OURS = re.compile(r"(.*\.experts)\.(gate|up|down)_proj\.(weight|bias)")
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_SEPARATE = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_PARTS = {"gate_up": ("gate", "up"), "down": ("down",)}


def fused_name(ours: str) -> str | None:
    """The name of the fused stack that holds one of our weights, or None if that is no routed experts' weight."""
    if not (found := _OURS.fullmatch(ours)):
        return None
    module, layer, weight = found.groups()
    return f"{module}.{'down' if layer == 'down' else 'gate_up'}_proj{'_bias' if weight == 'bias' else ''}"


def _stored(tensor: Tensor, family: Family) -> Tensor:
    """Swaps between [experts, outputs, inputs] and the family's own order."""
    return tensor.swapped(1, 2) if family.experts == "interleaved" and len(tensor.shape) == 3 else tensor


def fused(parts: Sequence[Tensor], family: Family) -> Tensor:
    join = interleaved if family.experts == "interleaved" else joined
    return _stored(join([part.swapped(0, 1) for part in parts]).swapped(0, 1), family)


def split(tensor: Tensor, count: int, family: Family) -> list[Tensor]:
    """The `count` parts that `fused` was given."""
    by_output = _stored(tensor, family).swapped(0, 1)
    size = by_output.shape[0] // count
    if family.experts == "interleaved":
        return [by_output.every(count, index).swapped(0, 1) for index in range(count)]
    return [by_output.rows(index * size, (index + 1) * size).swapped(0, 1) for index in range(count)]


def _renamed(tensors: Tensors, names: dict[str, str]) -> Tensors:
    return {".".join(names.get(part, part) for part in name.split(".")): tensor for name, tensor in tensors.items()}


def from_files(tensors: Tensors, family: Family) -> Tensors:
    """Stacks and fuses any experts that are stored one by one. An incomplete set is left as it is."""
    tensors = _renamed(tensors, {theirs: ours for ours, theirs in family.file_names.items()})
    counts: dict[str, int] = {}
    for found in filter(None, map(_SEPARATE.fullmatch, tensors)):
        counts[found[1]] = max(counts.get(found[1], 0), int(found[2]) + 1)
    for module, count in counts.items():
        for name, layers in _PARTS.items():
            names = [[f"{module}.{index}.{layer}_proj.weight" for index in range(count)] for layer in layers]
            shapes = {tensors[one].shape if one in tensors else None for each in names for one in each}
            if len(shapes) == 1 and None not in shapes:
                parts = [stacked([tensors.pop(one) for one in each]) for each in names]
                tensors[f"{module}.{name}_proj"] = fused(parts, family)
    return tensors


def to_files(tensors: Tensors, family: Family) -> Tensors:
    """Puts the experts in the layout in which the family is published."""
    if family.experts != "separate":
        return tensors
    found: Tensors = {}
    for name, tensor in tensors.items():
        if not (match := _FUSED.fullmatch(name)):
            found[name] = tensor
            continue
        layers = _PARTS[match[2]]
        for layer, part in zip(layers, split(tensor, len(layers), family), strict=True):
            found |= {f"{match[1]}.{index}.{layer}_proj.weight": part.layer(index) for index in range(part.shape[0])}
    return _renamed(found, dict(family.file_names))
