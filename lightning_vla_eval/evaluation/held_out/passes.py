"""The held-out pass: a subset of each loader, sampled and scored in that loader's scale."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from torch.utils.data import IterableDataset

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.evaluation.distributed import DistributedContext
from lightning_vla_eval.evaluation.held_out.actions import ActionCollector, ActionStats, join_stats
from lightning_vla_eval.evaluation.held_out.episodes import ChunkCollector, follow_episodes, missing_indices
from lightning_vla_eval.evaluation.held_out.examples import Example, Labels, read_example
from lightning_vla_eval.evaluation.held_out.loaders import belongs_in_worker
from lightning_vla_eval.evaluation.held_out.options import Scale, ScoreOptions
from lightning_vla_eval.evaluation.held_out.sampling import Sampler
from lightning_vla_eval.evaluation.held_out.scoring import HeldOutResult, Scorer
from lightning_vla_eval.evaluation.held_out.subset import HeldOutSet, Read
from lightning_vla_eval.evaluation.inference import InferenceContext
from lightning_vla_eval.policy.protocol import Policy

#: Up to this many sampled chunks on a rank wait for their scale. Past it, the data is read once more beforehand.
_MOST_WAITING_CHUNKS = 2**15


class HeldOutPasses:
    """Chooses a subset of each loader, and scores policies on it. Every rank must make the same calls.

    Attributes:
        sets: the subsets, by their loaders' names.
        stats: of the actions of each subset that has been read through, by its name and then by the actions' size.
        first_stats: the same of the first batches, after a trial.
    """

    def __init__(
        self, options: ScoreOptions, unpack: Callable[[Any], Example] | None, seed: int, max_batches: int | None
    ) -> None:
        self.options, self.seed, self._unpack, self._max_batches = options, seed, unpack, max_batches
        self._sampler = Sampler(seed, options.num_samples)
        self.forget()

    def forget(self) -> None:
        """Drop the subsets."""
        self.sets: dict[str, HeldOutSet] = {}
        self.stats: dict[str, dict[int, ActionStats]] = {}
        self.first_stats: dict[str, dict[int, ActionStats]] = {}
        self._sources: dict[str, _Source] = {}
        self._names: list[str] = []
        self._extras: dict[str, HeldOutSet] = {}

    def choose(
        self,
        loaders: Mapping[str, Any],
        training: Sequence[Any],
        max_examples: int | None,
        ranks: DistributedContext,
        context: InferenceContext,
    ) -> None:
        """Choose the subsets, unless these are the loaders of the present ones."""
        sources = {name: _Source(loader) for name, loader in loaders.items()}
        if not any(ranks.gather(lambda: [*sources.items()] != [*self._sources.items()])):
            return
        self.forget()
        self._names = list(loaders)
        for name, loader in loaders.items():
            self.sets[name] = HeldOutSet(
                loader,
                self.reader(name, context),
                max_examples=max_examples,
                seed=self.seed,
                max_batches=self._max_batches,
                in_worker=belongs_in_worker(loader, training),
                distributed=ranks,
                progress=context.progress,
            )
        self._sources = sources

    def reader(self, name: str, context: InferenceContext) -> Read:
        """What reads this loader's batches."""
        transfer = context.move if context.transfer is None else partial(context.transfer, self._names.index(name))
        return partial(read_example, transfer, self._unpack, context.dtype)

    def first_example(self, name: str, context: InferenceContext) -> Example | None:
        """This rank's first batch of a subset, if it has any."""
        with self.sets[name].batches(self.reader(name, context)) as batches:
            return next((batch.example for batch in batches), None)

    def score(
        self, name: str, policy: Policy, context: InferenceContext, scales: Mapping[str, Scale], is_trial: bool
    ) -> HeldOutResult | None:
        """A pass over one subset, or for a trial over its first batch. None where no action counts.

        Args:
            scales: by loader, those that go before the options' own.
        """
        data, read, options = self.sets[name], self.reader(name, context), self.options
        ranks, stats = data.distributed, self.first_stats if is_trial else self.stats
        collector = ActionCollector() if is_trial or name not in stats else None

        def read_through(collector: ActionCollector) -> list[ActionStats]:
            with data.batches(read) as batches:
                for example, _, rows in batches:
                    collector.add(example.actions, example.mask, rows)
            return collector.parts()

        def scale_of(size: int) -> Scale:
            if name in scales and ((kept := scales[name]) is None or len(kept) == size):
                return kept
            if options.action_scale != "std" or collector:
                return options.action_scale
            if len(stats[name]) > 1:
                raise InputError(
                    f"One held-out loader has actions of the sizes {sorted(stats[name])}, which no scale fits. Give "
                    "each size a loader of its own, or pass action_scale=None."
                )
            return stats[name][size].scale()

        must_wait = not is_trial and options.action_scale == "std" and name not in scales
        if (
            collector
            and must_wait
            and max(ranks.gather(lambda: data.size)) > _MOST_WAITING_CHUNKS / options.num_samples
        ):
            stats[name], collector = join_stats(chain(*ranks.gather(partial(read_through, collector)))), None
        scorer = Scorer(options, options.names(policy), context.device, ranks.size > 1, scale_of)
        chunks = ChunkCollector()

        def add(tensors: Sequence[Any], labels: Labels) -> None:
            scorer.add(tensors, labels)
            chunks.add(tensors, labels)

        ranks.gather(lambda: self._sampler.run(policy, data, read, context, add, collector, is_trial))
        if collector:
            stats[name], collector = join_stats(chain(*ranks.gather(collector.parts))), None
        found = scorer.result(ranks.gather(scorer.share), with_own=not is_trial)
        if found and not is_trial and found.labels.are_placed():
            found.detail = replace(found.detail, **self._follow_episodes(name, policy, context, found, chunks))
        return found

    def _follow_episodes(
        self, name: str, policy: Policy, context: InferenceContext, found: HeldOutResult, chunks: ChunkCollector
    ) -> dict[str, Any]:
        """Sample the first frames and the whole episodes, as far as the subset lacks them. They count in no score."""
        data, read = self.sets[name], self.reader(name, context)
        if name not in self._extras and not data.is_stream:
            self._extras[name] = data.others(missing_indices(found.labels, found.shown[1].shape[1]))
        if extra := self._extras.get(name):
            data.distributed.gather(lambda: self._sampler.run(policy, extra, read, context, chunks.add, None, False))
        scale = next(iter(self.stats[name].values())).scale()
        return follow_episodes([*chain(*data.distributed.gather(chunks.chunks))], scale)


class _Source:
    """A loader that a subset is chosen from. It equals another for the same loader, with a dataset of the same size."""

    def __init__(self, loader: Any) -> None:
        dataset = getattr(loader, "dataset", None)
        self._loader = loader
        self._size = len(dataset) if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Source) and self._loader is other._loader and self._size == other._size
