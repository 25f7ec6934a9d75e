"""A fixed, seeded subset of held-out data, shared out over the ranks. It is the same for any number of ranks."""

import copy
import hashlib
import random
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval._rng import derive_seed
from lightning_vla_eval.evaluation.distributed import DistributedContext
from lightning_vla_eval.evaluation.held_out import loaders
from lightning_vla_eval.evaluation.held_out.examples import Example, as_list
from lightning_vla_eval.evaluation.inference import Progress, seed_rng
from lightning_vla_eval.policy.batches import leaves, map_tensors

MAX_STREAM_EXAMPLES = 1_000_000
#: Turns a loaded batch into an :class:`Example` on the model's device.
Read = Callable[[Any], Example]


class Batch(NamedTuple):
    """A loaded batch, and its chosen examples.

    Attributes:
        keys: each chosen example's identity, from which its noise follows.
        rows: where they stand in the batch, or None for all of it.
    """

    example: Example
    keys: Sequence[int]
    rows: list[int] | None = None


class HeldOutSet:
    """Chooses its examples once, when it is built, which every rank must do together.

    A ``DataLoader`` over an indexed dataset loads only the chosen examples. Any other iterable is a stream, whose
    examples are known by a hash of their actions: those with the lowest hashes are chosen, in whatever order they come.

    Args:
        max_batches: where to cut a stream that may never end.
        in_worker: load in a worker process even where the loader has none.

    Attributes:
        size: this rank's number of examples.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        read: Read,
        *,
        max_examples: int | None,
        seed: int,
        max_batches: int | None,
        in_worker: bool,
        distributed: DistributedContext,
        progress: Progress,
    ) -> None:
        is_spent_once = isinstance(loader, Iterator) and type(loader).__module__ in ("builtins", "itertools")
        if is_spent_once or not isinstance(loader, Iterable):
            raise TypeError(
                f"Held-out data must be iterable again and again, as a DataLoader is, got {type(loader).__name__}."
            )
        self.seed, self.distributed, self.size = seed, distributed, 0
        # Of what this rank read in the latest pass, and of what all ranks read in each whole pass.
        self._fingerprint, self._order, self._fingerprints = 0, 0, set[tuple]()
        self._has_repeats = False
        self._loader: Any = loader
        self._source: Any = loader
        self._max_batches, self._needs_copy = max_batches, True
        with loaders.seeded(loader, seed):
            self.is_stream = not loaders.is_indexed(loader)
            if isinstance(loader, DataLoader) and not self.is_stream:
                self._choose_by_index(loader, max_examples, in_worker)
            elif type(loader) is DataLoader:
                self._loader = loaders.private_copy(loader, in_worker=in_worker)
        if self.is_stream:
            self._choose_from_stream(read, max_examples, progress)

    @contextmanager
    def batches(self, read: Read) -> Iterator[Iterator[Batch]]:
        """Gives this rank's batches. Random augmentations and shuffles are seeded, so they repeat at every pass."""

        def read_copy(batch: Any) -> Example:
            return read(map_tensors(torch.clone, batch) if self._needs_copy else batch)  # models may work in place

        self._fingerprint = self._order = 0
        found: Any = self._from_stream(read_copy) if self.is_stream else self._by_index(read_copy)
        with loaders.seeded(self._loader, self.seed), closing(found):
            yield found if self.size else iter(())

    def others(self, keys: Collection[int]) -> "HeldOutSet":
        """A set of those of these indices that the loader holds, for an indexed loader. Every rank must call it."""
        other, ranks = copy.copy(self), self.distributed
        with loaders.seeded(self._source, self.seed):
            batches = loaders.index_batches(self._source, ranks, lambda pool: [key for key in pool if key in keys])
        other._indices = batches[ranks.rank :: ranks.size]
        other._loader = loaders.private_copy(self._loader, other._indices)
        other.size = sum(map(len, other._indices))
        return other

    def tasks(self, read: Read) -> set[str]:
        """The chosen examples' tasks. It reads them all, without the model, on every rank together."""

        def own_tasks() -> set[str]:
            tasks = set()
            with self.batches(read) as batches:
                for example, _, rows in batches:
                    if example.task is not None:
                        tasks.update(np.array(as_list(example.task), dtype=str)[rows or slice(None)].tolist())
            return tasks

        return set().union(*self.distributed.gather(own_tasks))

    def has_changed(self, order_matters: bool) -> bool:
        """After a whole pass: whether it read other data than the first did. Every rank must call it."""
        # Examples with equal actions are told apart only by their order.
        parts = self.distributed.gather(lambda: (self._fingerprint, self._order * (order_matters or self._has_repeats)))
        self._fingerprints.add(tuple(map(sum, zip(*parts, strict=True))))
        return len(self._fingerprints) > 1

    def _choose_by_index(self, loader: DataLoader, count: int | None, in_worker: bool) -> None:
        def sample(pool: Sequence[int]) -> Sequence[int]:
            return pool if count is None or count >= len(pool) else sorted(random.Random(self.seed).sample(pool, count))

        ranks = self.distributed
        signatures = ranks.gather(lambda: loaders.signature(loader, in_worker)) if ranks.size > 1 else []
        # Where each rank holds data of its own, equal indices are different examples.
        self.is_stream = any(each != signatures[0] for each in signatures)
        if self.is_stream:
            self._indices = loaders.index_batches(loader, DistributedContext(), list)
        else:
            self._indices = loaders.index_batches(loader, ranks, sample)[ranks.rank :: ranks.size]
        self._loader, self.size = loaders.private_copy(loader, self._indices, in_worker), sum(map(len, self._indices))
        self._needs_copy = not self._loader.num_workers and loader.collate_fn is not default_collate
        if self._needs_copy and self._indices:  # unless two loads of a batch share no memory
            loads = [list(leaves(batch)) for batch in loaders.private_copy(loader, self._indices[:1] * 2)]
            first, second = ({x.untyped_storage().data_ptr() for _, x in each if torch.is_tensor(x)} for each in loads)
            self._needs_copy = not first.isdisjoint(second)

    def _by_index(self, read: Read) -> Iterator[Batch]:
        batches = iter(self._loader) if self._loader.num_workers else loaders.load_here(self._loader)
        for place, indices in enumerate(self._indices):
            seed_rng(derive_seed(self.seed, "load", indices[0]))
            batch = next(batches)
            if place == 0:
                self._fingerprint = loaders.batch_digest(batch)
            yield Batch(read(batch), indices)

    def _choose_from_stream(self, read: Read, count: int | None, progress: Progress) -> None:
        rank, shards = self.distributed.rank, self.distributed.gather(lambda: self._read_hashes(read, progress))
        is_replicated = all(np.array_equal(np.sort(shard), np.sort(shards[0])) for shard in shards)
        if is_replicated:
            rank, shards = 0, shards[:1]
        seen: Counter[int] = Counter()
        keys = [np.array(_distinct_keys(shard.tolist(), seen), np.uint64) for shard in shards]
        self._has_repeats = len(seen) < seen.total()
        ranked = np.sort(np.concatenate(keys))
        self._highest_key = 2**64 if count is None or count >= len(ranked) else int(ranked[count - 1])
        self._readers = self.distributed.size if is_replicated else 1
        earlier = np.concatenate([shards[0][:0], *shards[:rank]])
        self._seen_on_earlier_ranks = Counter(earlier[np.isin(earlier, shards[rank])].tolist())
        own = list(filter(self._is_chosen, keys[rank].tolist()))
        self.size, self._expected_fingerprint = len(own), sum(own)

    def _is_chosen(self, key: int) -> bool:
        """Whether this rank scores a stream's example. Ranks that all read the same stream share it out by key."""
        return key <= self._highest_key and (key >> 1) % self._readers == self.distributed.rank % self._readers

    def _from_stream(self, read: Read) -> Iterator[Batch]:
        seen = self._seen_on_earlier_ranks.copy()
        for example in map(read, islice(self._loader, self._max_batches)):
            keys = _distinct_keys(self._hashes(example), seen)
            if rows := [row for row, key in enumerate(keys) if self._is_chosen(key)]:
                self._order = derive_seed(self._order, *(keys[row] for row in rows))
                self._fingerprint += sum(keys[row] for row in rows)
                yield Batch(example, [keys[row] for row in rows], None if len(rows) == len(keys) else rows)
            if self._fingerprint == self._expected_fingerprint:
                return
        if seen == self._seen_on_earlier_ranks:
            raise InputError("The held-out data gave no batch this time, but had some at first.")

    def _read_hashes(self, read: Read, progress: Progress) -> np.ndarray:
        hashes = array("Q")
        with loaders.seeded(self._loader, self.seed), progress("Reading held-out data", self._max_batches) as advance:
            for batch in islice(self._loader, self._max_batches):
                hashes.extend(self._hashes(read(map_tensors(torch.clone, batch))))
                if len(hashes) > MAX_STREAM_EXAMPLES:
                    raise InputError(
                        f"A held-out stream may hold {MAX_STREAM_EXAMPLES:,} examples, and this one holds more. If it "
                        "never ends, cut it with Trainer(limit_val_batches=<a number>) or Evaluator(max_batches=...)."
                    )
                advance(1)
        return np.array(hashes, dtype=np.uint64)

    def _hashes(self, example: Example) -> list[int]:
        rows, key = example.actions.to("cpu", torch.float32).numpy(), b"%d" % self.seed
        return [
            int.from_bytes(hashlib.blake2b(row.tobytes(), digest_size=8, key=key).digest(), "little") for row in rows
        ]


def _distinct_keys(hashes: Iterable[int], seen: Counter[int]) -> list[int]:
    """Give each repeat of a hash a key of its own, counted in ``seen``. Any order gives the same set of keys."""
    keys = []
    for value in hashes:
        keys.append(derive_seed(value, seen[value]) << 1 if seen[value] else value)
        seen[value] += 1
    return keys
