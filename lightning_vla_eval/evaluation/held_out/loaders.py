"""Reads from a user's loaders without disturbing them or the training that shares their data.

Indices are into a loader's ``base_dataset``.
"""

import gc
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from numbers import Integral
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, Subset

from lightning_vla_eval._arguments import is_a
from lightning_vla_eval._rng import derive_seed
from lightning_vla_eval.evaluation.distributed import DistributedContext
from lightning_vla_eval.evaluation.inference import isolate_rng, seed_rng
from lightning_vla_eval.policy.batches import leaves

_MOST_LISTED_BATCHES, _MOST_OBJECTS_SEARCHED, _ITEMS_COMPARED = 1_000_000, 20_000, 5
_NOT_SEARCHED = {"torch", "numpy", "lightning", "pytorch_lightning", *sys.stdlib_module_names}


def is_indexed(loader: object) -> bool:
    """Whether the loader's batches can be rebuilt from indices into its dataset. It may draw random numbers."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return False
    if known_indices(loader) is not None:
        return True
    try:
        is_listable = len(loader) <= _MOST_LISTED_BATCHES
    except TypeError:  # a sampler without a length
        return False
    return is_listable and all(isinstance(key, Integral | torch.Tensor) for key in next(iter(loader.batch_sampler), ()))


def base_dataset(loader: DataLoader) -> Any:
    """The dataset under any ``Subset``."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def _in_base(loader: DataLoader, indices: Sequence[int]) -> Sequence[int]:
    dataset = loader.dataset
    while type(dataset) is Subset:
        indices, dataset = [int(dataset.indices[index]) for index in indices], dataset.dataset
    return indices


def _sampler_pool(sampler: Any) -> Sequence[int] | None:
    """All that a sampler of a standard kind draws from, before a ``DistributedSampler`` pads or shares it out."""
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is data.DistributedSampler:
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if type(sampler) is data.SubsetRandomSampler or isinstance(sampler, list | range):
        keys = list(getattr(sampler, "indices", sampler))
        return sorted(map(int, keys)) if all(isinstance(key, Integral | torch.Tensor) for key in keys[:1]) else None
    # Lightning wraps a user's sampler for DDP.
    inner = getattr(getattr(sampler, "dataset", None), "_sampler", None)
    return None if inner is None else _sampler_pool(inner)


def known_indices(loader: DataLoader) -> Sequence[int] | None:
    """What the loader draws from, or None where only running its sampler would tell."""
    pool = _sampler_pool(loader.batch_sampler.sampler) if type(loader.batch_sampler) is BatchSampler else None
    return None if pool is None else _in_base(loader, pool)


def index_batches(
    loader: DataLoader, distributed: DistributedContext, choose: Callable[[Sequence[int]], Sequence[int]]
) -> list[list[int]]:
    """Batches of the indices that ``choose`` takes from all ranks'. Each comes once: padding is gone."""
    batcher: Any = loader.batch_sampler

    def own_groups() -> list[Sequence[int]]:
        known = known_indices(loader)
        if known is not None:
            return [known]
        return [_in_base(loader, list(map(int, group))) for group in islice(batcher, len(loader))]

    groups = [group for part in distributed.gather(own_groups) for group in part]
    is_one_range = groups and isinstance(groups[0], range) and groups.count(groups[0]) == len(groups)
    chosen = choose(groups[0] if is_one_range else sorted({index for group in groups for index in group}))
    if type(batcher) is BatchSampler:
        return list(BatchSampler(chosen, batcher.batch_size, drop_last=False))
    # A batch sampler of the user's own may group examples that only fit with each other, so its groups stay.
    wanted, batches = set(chosen), []
    for group in sorted(map(list, groups)):
        if members := [index for index in dict.fromkeys(group) if index in wanted]:
            wanted.difference_update(members)
            batches.append(members)
    return batches


def private_copy(loader: DataLoader, batches: Iterable[list[int]] | None = None, in_worker: bool = False) -> DataLoader:
    """A loader like this one, or of just these batches, that shares no workers, iterator or generator with it.

    Its workers start anew for each pass, since those that persist would go on with other random augmentations.
    ``in_worker`` gives it one even where the loader has none.
    """
    layout: dict[str, Any] = {"dataset": base_dataset(loader), "batch_sampler": batches}
    if batches is None and loader.batch_size is None and loader.batch_sampler is not None:
        layout = {"dataset": loader.dataset, "batch_sampler": loader.batch_sampler}
    elif batches is None:
        dataset: Any = loader.dataset  # Accelerate's share of a stream repeats examples to fill its last batch
        layout = {
            "dataset": dataset.dataset if is_a(dataset, "IterableDatasetShard") else dataset,
            "batch_size": loader.batch_size,
        }
        if not isinstance(loader.dataset, IterableDataset):
            layout["sampler"] = _sampler_pool(loader.sampler) or loader.sampler
    return DataLoader(
        **layout,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers or int(in_worker),
        worker_init_fn=partial(_start_worker, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        pin_memory=loader.pin_memory and torch.cuda.is_available(),
        # A batch that cannot be pickled never arrives, and a loader without workers may well make such batches.
        timeout=600 if in_worker and not loader.num_workers else loader.timeout,
    )


def load_here(loader: Any) -> Iterator[Any]:
    """The batches of a ``private_copy`` without workers. A DataLoader adds 2% to a small model's time."""
    fetch = getattr(loader.dataset, "__getitems__", None) or (lambda indices: [loader.dataset[i] for i in indices])
    return map(loader.collate_fn, map(fetch, loader.batch_sampler))


def _start_worker(initialise: Callable[[int], None] | None, number: int) -> None:
    seed = torch.initial_seed()
    if initialise is not None:
        initialise(number)
    seed_rng(seed)  # it may have seeded by the clock or by the rank


def belongs_in_worker(loader: object, training: Sequence[object]) -> bool:
    """Whether training reads the same kind of dataset in workers.

    A dataset that opens its file on first use must then never be read in this process: workers that are forked later
    would share the handle, and read each other's rows.
    """

    def kinds(loader: DataLoader) -> set[type]:
        inside = (type(each) for each in _reachable(loader.dataset) if isinstance(each, Dataset))
        return {kind for kind in (type(base_dataset(loader)), *inside) if not kind.__module__.startswith("torch.")}

    forking = [each for each in training if isinstance(each, DataLoader) and each.num_workers]
    return isinstance(loader, DataLoader) and any(kinds(each) & kinds(loader) for each in forking)


@contextmanager
def seeded(loader: object, seed: int) -> Iterator[None]:
    """Seed the global RNGs, and those that the loader's dataset, transforms and sampler hold. Restore all after."""
    with isolate_rng(), ExitStack() as undo:
        seed_rng(seed)
        for rng in _reachable(loader):
            if isinstance(rng, np.random.Generator):
                undo.callback(setattr, rng.bit_generator, "state", rng.bit_generator.state)
                rng.bit_generator.state = type(rng.bit_generator)(seed).state
            elif isinstance(rng, np.random.RandomState | torch.Generator):
                undo.callback(rng.set_state, rng.get_state())  # type: ignore[arg-type]
                rng.manual_seed(seed) if isinstance(rng, torch.Generator) else rng.seed(seed % 2**32)
            elif type(rng) is random.Random:
                undo.callback(rng.setstate, rng.getstate())
                rng.seed(seed)
        yield


def _reachable(root: object) -> list[object]:
    """The objects that ``root`` holds or that its code names, nearest first."""
    found, queue = {id(root): root}, deque([root])
    while queue and len(found) < _MOST_OBJECTS_SEARCHED:
        for each in _held_by(queue.popleft()):
            if id(each) not in found and not isinstance(each, str | int | float):
                found[id(each)] = each
                queue.append(each)
    return list(found.values())


def _held_by(holder: Any) -> list[object]:
    if isinstance(holder, type | FunctionType) and str(holder.__module__).partition(".")[0] in _NOT_SEARCHED:
        return []
    if isinstance(holder, FunctionType):
        named = [holder.__globals__.get(name) for name in holder.__code__.co_names]
        in_modules = [
            vars(each).get(name) for each in named if isinstance(each, ModuleType) for name in holder.__code__.co_names
        ]
        return [*(holder.__closure__ or ()), *named, *in_modules]
    is_long = (
        type(holder) in (list, tuple, dict, set) and len(holder) > 256 and not isinstance(next(iter(holder)), Dataset)
    )
    is_data = is_long or isinstance(holder, ModuleType | np.ndarray | torch.Tensor) or is_a(holder, "Trainer")
    return [] if is_data else gc.get_referents(holder)


def batch_digest(batch: Any) -> int:
    """A hash of some values from across each array of a batch."""
    arrays = [leaf for _, leaf in leaves(batch) if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.dtype != object]
    return derive_seed(*((flat := array.reshape(-1))[:: len(flat) // 256 + 1].tolist() for array in arrays))


def signature(loader: DataLoader, in_worker: bool, key: str | None = None) -> tuple[int, list[int]]:
    """The base dataset's size, and digests of a few items from across it: of their ``key`` alone, if they have it."""
    size = len(base_dataset(loader))
    items = private_copy(loader, [[index] for index in range(0, size, size // _ITEMS_COMPARED + 1)], in_worker)
    items.num_workers = min(items.num_workers, 1)
    with seeded(items, 0):
        return size, [batch_digest(item.get(key, item) if isinstance(item, Mapping) else item) for item in items]


def flatten_loaders(loaders: Any) -> list[Any]:
    """A loader, or a collection of loaders, as a list. A list of anything else is one loader of ready batches."""
    return [loader for _, loader in loaders_with_paths(loaders)]


def loaders_with_paths(loaders: Any, path: tuple[str, ...] = ()) -> list[tuple[tuple[str, ...], Any]]:
    """Each loader of a collection, after the keys of the dicts that it stands in."""
    if is_a(loaders, "CombinedLoader"):
        return loaders_with_paths(loaders.iterables, path)
    if isinstance(loaders, dict):
        return [each for key, member in loaders.items() for each in loaders_with_paths(member, (*path, str(key)))]
    if isinstance(loaders, list | tuple) and all(map(_holds_loaders, loaders)):
        return [each for member in loaders for each in loaders_with_paths(member, path)]
    # Accelerate wraps a loader to pad its last batches, which would count some examples twice.
    return [] if loaders is None else [(path, getattr(loaders, "base_dataloader", loaders))]


def _holds_loaders(member: Any) -> bool:
    """Whether this is a loader or a collection of them, and not a batch."""
    if isinstance(member, dict | list | tuple):
        return bool(member) and all(map(_holds_loaders, member.values() if isinstance(member, dict) else member))
    is_data = isinstance(member, str) or hasattr(member, "keys") or hasattr(member, "shape")
    return hasattr(member, "__iter__") and not is_data
