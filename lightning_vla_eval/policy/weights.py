"""Compares weights by a few values of each tensor, which takes no time even for a large model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice, permutations
from typing import Any

import torch
from torch import Tensor, nn

_VALUES_PER_TENSOR = 64
#: How far loaded weights may lie from those in a file, as a share of their size: by rounding, or by a merged adapter.
_ROUNDING, _MERGED = 0.005, 0.3
#: A copy that has come less than this share of the trained weights' way is as good as untrained.
_LEAST_PROGRESS = 0.01


def sample_weights(module: nn.Module) -> dict[str, Tensor]:
    """A copy of a few values from each parameter, by its name."""
    return {
        name: some_values(weight).clone()
        for name, weight in module.named_parameters()
        if not nn.parameter.is_lazy(weight)
    }


def are_equal(sampled: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> bool:
    """Whether the parameters that both have agree, in the type of ``others``: a module may save in half precision."""
    pairs = ((sampled[name], others[name]) for name in sampled.keys() & others.keys())
    return all(a.shape == b.shape and torch.allclose(b, a.to(b), 0, 0, equal_nan=True) for a, b in pairs)


def unloaded_weights(module: nn.Module, saved: Mapping[str, Tensor]) -> list[str]:
    """The parameters and buffers that are like no saved tensor, although one of their shape has been left unused."""
    ours: dict[object, dict[str, Tensor]] = defaultdict(dict)
    theirs: dict[object, list[Tensor]] = defaultdict(list)
    for name, weight in module.state_dict().items():
        if _is_dense_float(weight):
            ours[weight.shape][name] = some_values(weight).float().cpu()
    for tensor in saved.values():
        if tensor.shape in ours and _is_dense_float(tensor):
            theirs[tensor.shape].append(some_values(tensor).float())
    found, tolerance = [], _MERGED if any("lora" in name.lower() for name in saved) else _ROUNDING
    for shape, candidates in theirs.items():
        rows, others = (torch.stack(each).nan_to_num(0, 0, 0) for each in ([*ours[shape].values()], candidates))
        is_near = torch.cdist(rows.double(), others.double()) <= tolerance * rows.norm(dim=1, keepdim=True)
        if not is_near.any(dim=0).all():
            found += [name for name, near in zip(ours[shape], is_near, strict=True) if not near.any()]
    return found


def lags_behind(start: Iterable[Tensor], copy: Iterable[Tensor], trained: Iterable[Tensor]) -> bool:
    """Whether a copy of some weights has hardly left their ``start``, while training has moved them."""
    first, *others = ([each.detach().cpu().float() for each in side] for side in (start, copy, trained))
    if not first or any([each.shape for each in side] != [each.shape for each in first] for side in others):
        return False
    behind, ahead = ((torch.cat(side) - torch.cat(first)).norm() for side in others)
    return bool(behind < _LEAST_PROGRESS * ahead)


class StaleCopies:
    """Finds layers that began as copies of others, have not followed them in training, and run in their place.

    Build it before the module is trained or loaded.
    """

    def __init__(self, module: nn.Module) -> None:
        groups: dict[object, dict[str, nn.Module]] = defaultdict(dict)
        for name, layer in module.named_modules():
            weight = next(layer.parameters(recurse=False), None)
            # Constant weights, such as a norm's, are equal without being copies.
            if _is_dense_float(weight) and len((values := some_values(weight).float().cpu()).unique()) > 1:
                groups[tuple(values.tolist())][name] = layer
        self._groups = [(_first_values(next(iter(each.values()))), each) for each in groups.values() if len(each) > 1]

    @contextmanager
    def in_use(self) -> Iterator[list[str]]:
        """Gives a list which, after the block, names the stale copies that ran in it while their originals did not."""
        pairs: list[tuple[str, nn.Module, nn.Module]] = []
        for start, layers in self._groups:
            for (name, copy), (_, original) in permutations(islice(layers.items(), 4), 2):
                if lags_behind([start], [_first_values(copy)], [_first_values(original)]):
                    pairs.append((name, copy, original))
        ran, found = set[nn.Module](), list[str]()
        with ExitStack() as hooks:
            for layer in {layer for _, *both in pairs for layer in both}:
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: ran.add(layer)))
            yield found
        followed = {name for name, _, original in pairs if original in ran}
        found += dict.fromkeys(name for name, copy, _ in pairs if copy in ran and name not in followed)


def stale_copy_caution(layers: list[str]) -> str:
    """The sentence for what :class:`StaleCopies` has found."""
    return (
        f"The policy runs {layers[0]}, a copy of weights that is still as good as untrained, and not the trained "
        "original. It may never be updated or saved, or be an average that has hardly started."
    )


def _first_values(layer: nn.Module) -> Tensor:
    return some_values(next(layer.parameters(recurse=False))).clone()


def _is_dense_float(value: Any) -> bool:
    is_made = isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta
    return is_made and value.is_floating_point() and value.layout == torch.strided


def some_values(weight: Any) -> Tensor:
    """About 64 values from across a tensor."""
    local = weight.to_local() if hasattr(weight, "to_local") else weight  # this rank's part of a sharded one
    return local.detach().flatten()[:: max(1, local.numel() // _VALUES_PER_TENSOR)]
