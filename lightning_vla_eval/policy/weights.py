"""Compares weights by a few values of each tensor, which takes no time even for a large model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_VALUES_PER_TENSOR = 64
#: How far weights may lie from those in a file, as a share of their size. Rounding or a merged adapter stays within it.
_NEAR = 0.3


def sample_weights(module: nn.Module) -> dict[str, Tensor]:
    """A copy of a few values from each parameter, by its name."""
    return {name: some_values(weight).clone() for name, weight in module.named_parameters()}


def are_equal(sampled: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> bool:
    """Whether the parameters that both have agree, in the type of ``others``: a module may save in half precision."""
    pairs = ((sampled[name], others[name]) for name in sampled.keys() & others.keys())
    return all(a.shape == b.shape and torch.allclose(b, a.to(b), 0, 0, equal_nan=True) for a, b in pairs)


def unloaded_weights(module: nn.Module, saved: Iterable[Tensor]) -> list[str]:
    """The parameters that are like none of the saved tensors, although one of their shape has been left unused."""
    ours, theirs = defaultdict(dict[str, Tensor]), defaultdict(list)  # type: ignore[var-annotated]
    for name, weight in module.named_parameters():
        ours[weight.shape][name] = some_values(weight).float().cpu()
    for tensor in saved:
        if tensor.shape in ours and tensor.is_floating_point() and tensor.layout == torch.strided:
            theirs[tensor.shape].append(some_values(tensor).float())
    found = []
    for shape, candidates in theirs.items():
        rows = torch.stack([*ours[shape].values()]).nan_to_num()
        is_near = torch.cdist(rows, torch.stack(candidates).nan_to_num()) <= _NEAR * rows.norm(dim=1, keepdim=True)
        if not is_near.any(dim=0).all():
            found += [name for name, near in zip(ours[shape], is_near, strict=True) if not near.any()]
    return found


def some_values(weight: Any) -> Tensor:
    """About 64 values from across a tensor."""
    local = weight.to_local() if hasattr(weight, "to_local") else weight  # this rank's part of a sharded one
    return local.detach().flatten()[:: max(1, local.numel() // _VALUES_PER_TENSOR)]
