"""A fixed, seeded subset of held-out data, shared out over a team. It is the same at any team size."""

import hashlib
import random
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_vla_eval.evaluation.example import Example
from lightning_vla_eval.evaluation.isolation import derive_seed, kept_generators, seed_generators
from lightning_vla_eval.evaluation.loaders import index_batches, is_indexed, private_copy
from lightning_vla_eval.evaluation.noise import ExampleNoise
from lightning_vla_eval.evaluation.overlap import makes_new_tensors, signature
from lightning_vla_eval.evaluation.progress import Progress, no_progress
from lightning_vla_eval.evaluation.team import ALONE, Team
from lightning_vla_eval.policy.batches import map_tensors

MAX_STREAM_EXAMPLES = 1_000_000
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Pick:
    """The chosen examples of one batch.

    Attributes:
        keys: each example's identity, from which its noise follows.
        rows: where they stand in the batch, or None for all of it.
    """

    keys: Sequence[int]
    rows: list[int] | None = None


class HeldOutSet:
    """Chooses its examples once, when it is built, which every rank must do together.

    A ``DataLoader`` over an indexed data set loads only the chosen examples. Any other iterable is a stream: it is
    read through once to choose, and at each evaluation up to the last chosen example.

    Args:
        read: turns a loaded batch into an :class:`Example`, on the model's device.
        max_batches: where to cut a stream that may never end.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        read: Callable[[Any], Example],
        *,
        max_examples: int | None,
        seed: int = 0,
        max_batches: int | None = None,
        team: Team = ALONE,
        progress: Progress = no_progress,
    ) -> None:
        is_spent_once = isinstance(loader, Iterator) and type(loader).__module__ in ("builtins", "itertools")
        if is_spent_once or not isinstance(loader, Iterable):
            raise TypeError(
                f"Held-out data must be iterable again and again, as a DataLoader is, got {type(loader).__name__}."
            )
        self.seed, self.team, self.noise = seed, team, ExampleNoise(seed)
        with kept_generators(_CPU):
            self._loader, self.is_stream = loader, not is_indexed(loader)
        self._read = lambda batch: read(map_tensors(torch.clone, batch))  # hooks and models may work in place
        #: This rank's picks, by the batch's place in `_loader`.
        self._picks: dict[int, Pick] = {}
        with kept_generators(_CPU):
            if isinstance(loader, DataLoader) and not self.is_stream:
                self._choose_by_index(loader, max_examples)
            elif type(loader) is DataLoader:
                self._loader = private_copy(loader)
            if self.is_stream:
                self._picks = self._choose_from_stream(max_examples, max_batches, progress)
            elif self._picks and makes_new_tensors(cast(DataLoader, self._loader), self._picks[0].keys):
                self._read = read

    def __len__(self) -> int:
        """This rank's number of examples."""
        return sum(len(pick.keys) for pick in self._picks.values())

    def __iter__(self) -> Iterator[tuple[Example, Pick]]:
        """This rank's batches. It seeds the global generators, so that random augmentations repeat."""
        if not self._picks:
            return
        batches = self._start()
        for place in range(max(self._picks) + 1):
            pick = self._picks.get(place)
            if not self.is_stream:
                seed_generators(derive_seed(self.seed, "load", self._picks[place].keys[0]), _CPU)
            try:
                batch = next(batches)
            except StopIteration:
                raise ValueError(f"The held-out data ended after {place} batches, but had more at first.") from None
            if pick is not None:
                yield self._read(batch), pick

    def _start(self) -> Iterator[Any]:
        seed_generators(self.seed, _CPU)
        return iter(self._loader)

    def _choose_by_index(self, loader: DataLoader, count: int | None) -> None:
        def sample(pool: Sequence[int]) -> Sequence[int]:
            return pool if count is None or count >= len(pool) else sorted(random.Random(self.seed).sample(pool, count))

        team = self.team
        # Where each rank holds data of its own, equal indices are different examples.
        self.is_stream = team.size > 1 and len(set(team.gather(lambda: signature(loader)))) > 1
        seed_generators(self.seed, _CPU)
        if self.is_stream:
            self._loader = private_copy(loader, index_batches(loader, ALONE, list))
        else:
            batches = index_batches(loader, team, sample)[team.rank :: team.size]
            self._loader = private_copy(loader, batches)
            self._picks = {place: Pick(indices) for place, indices in enumerate(batches)}

    def _choose_from_stream(self, count: int | None, max_batches: int | None, progress: Progress) -> dict[int, Pick]:
        """A stream has no indices, so an example is known by its actions and by how often they have come before."""
        surveys = self.team.gather(lambda: self._survey(max_batches, progress))
        replicated = all(np.array_equal(digests, surveys[0][0]) for digests, _ in surveys)
        shards = [digests for digests, _ in (surveys[:1] if replicated else surveys)]
        keys = _distinct_keys(np.concatenate(shards))
        chosen = np.sort(np.argsort(keys, kind="stable")[:count])
        first = 0 if replicated else sum(map(len, shards[: self.team.rank]))
        starts = first + np.cumsum([0, *surveys[self.team.rank][1]])
        picks = {}
        for place, members in enumerate(np.split(chosen, np.searchsorted(chosen, starts))[1:-1]):
            if len(members):
                whole = len(members) == starts[place + 1] - starts[place]
                picks[place] = Pick(keys[members].tolist(), None if whole else (members - starts[place]).tolist())
        return dict(list(picks.items())[self.team.rank :: self.team.size]) if replicated else picks

    def _survey(self, max_batches: int | None, progress: Progress) -> tuple[np.ndarray, list[int]]:
        """A digest of each example's actions, and the size of each batch."""
        digests, sizes = array("Q"), []
        with progress("Reading held-out data", max_batches) as advance:
            for batch in islice(self._start(), max_batches):
                rows = self._read(batch).actions.to("cpu", torch.float32).numpy()
                for row in rows:
                    digests.frombytes(hashlib.blake2b(row.tobytes(), digest_size=8, key=b"%d" % self.seed).digest())
                sizes.append(len(rows))
                if len(digests) > MAX_STREAM_EXAMPLES:
                    raise ValueError(
                        f"A held-out stream may hold {MAX_STREAM_EXAMPLES:,} examples, and this one holds more. "
                        "If it never ends, cut it with Trainer(limit_val_batches=<a number of batches>)."
                    )
                advance(1)
        return np.array(digests, dtype=np.uint64), sizes


def _distinct_keys(digests: np.ndarray) -> np.ndarray:
    """Give each repeat of a digest a key of its own. The set of keys does not depend on the order."""
    order = np.argsort(digests, kind="stable")
    ranked = digests[order]
    repeats = np.arange(len(ranked)) - np.searchsorted(ranked, ranked)
    keys = digests.copy()
    for index in np.flatnonzero(repeats):
        keys[order[index]] = derive_seed(ranked[index], repeats[index]) << 1
    return keys
