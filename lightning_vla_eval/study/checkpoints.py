"""Finds saved checkpoints, and says which run, branch and step each belongs to."""

import hashlib
import json
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.policy.batches import leaves
from lightning_vla_eval.policy.checkpoints import ORIGIN, callback_state, load_checkpoint, origin_of
from lightning_vla_eval.policy.unpickling import holds_placeholder, members
from lightning_vla_eval.records import Branch, Origin
from lightning_vla_eval.records.files import WATCH_FILE
from lightning_vla_eval.records.recipes import PARTIAL, as_recipe
from lightning_vla_eval.study.watch_state import BEST_NAME, WatchState

_STEP = re.compile(r"(?:step|iter|checkpoint|ckpt)[=_-]?(\d+)|(?<=/)(\d{3,})(?=/|\.\w+$|$)")
_SEED = re.compile(r"seed[=_-]?(\d+)")
#: What else differs between the names of one run's checkpoints.
_PROGRESS = re.compile(r"epoch[=_-]?\d+|\w+=-?\d+\.\d+|(?<![a-z])(last|latest|best|final)(?![a-z])")
#: The parts of a Lightning checkpoint that an evaluation does not load, and which may therefore hold objects.
_UNUSED = ("hyper_parameters", "hparams_type", "callbacks", "optimizer_states", "lr_schedulers")


class UnusableCheckpoint(InputError):
    """A file that cannot be scored, which says nothing against the others."""


class UnreadableCheckpoint(UnusableCheckpoint):
    """A file that is damaged, or is no Lightning checkpoint of plain weights."""


class ChangedCheckpoint(UnusableCheckpoint):
    """A file that was overwritten or deleted after it was identified."""


@dataclass(frozen=True)
class Checkpoint:
    """One set of weights on disk. ``run``, ``step``, ``training_seed`` and ``branch`` are as in ``Evaluation``.

    Attributes:
        digest: of the file, or of the files in the folder.
        has_run_id: whether its run is recorded in it. Otherwise that is told from its path.
        logged: the ``scores``, their ``protocol`` and the ``cautions`` that the callback put in it for this step.
        folders: where its run's config and records may be, the likeliest first.
        curve_step: its place on training's curves, which with several optimizers is not ``step``.
        is_named: whether the user gave its own path, and not a folder above it.
        status: the sizes and times of its files when they were read.
    """

    path: Path
    digest: str
    run: str
    step: int
    training_seed: int | None
    branch: Branch = field(default_factory=Branch, compare=False, repr=False)
    has_run_id: bool = field(default=False, compare=False)
    logged: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    folders: tuple[Path, ...] = field(default=(), compare=False, repr=False)
    curve_step: int = field(default=0, compare=False, repr=False)
    is_named: bool = field(default=True, compare=False, repr=False)
    status: object = field(default=None, compare=False, repr=False)
    #: Whether a server holds the weights, so that there is no file.
    is_served: ClassVar[bool] = False

    @property
    def origin(self) -> Origin:
        """Its run and branch."""
        return Origin(self.run, self.training_seed, self.branch)

    def check_unchanged(self) -> None:
        """Refuse a file that no longer holds the bytes that were identified."""
        try:
            if _status(self.path) != self.status and digest_of(_bytes(self.path)) != self.digest:
                raise ChangedCheckpoint(f"{self.path} has been overwritten since it held step {self.step}.")
        except FileNotFoundError:
            raise ChangedCheckpoint(f"{self.path} has been deleted.") from None


def find_checkpoints(paths: Iterable[str | os.PathLike[str]], name: str | None, any_format: bool) -> list[Checkpoint]:
    """The checkpoints at these paths, by run and step. Copies of one, such as ``last.ckpt``, count once.

    Args:
        name: of the callback whose records are taken, where a checkpoint holds several.
        any_format: the user loads them, so a file need not be Lightning's and a folder may be one checkpoint.
    """
    given = [Path(path).expanduser() for path in paths]
    found: dict[tuple[str, int], list[Checkpoint]] = {}
    unusable = []
    for file in dict.fromkeys(file for path in given for file in _files(path, any_format)):
        try:
            checkpoint = replace(identify(file, name, any_format), is_named=file in given)
        except UnusableCheckpoint as error:
            if file in given:
                raise
            unusable.append(error)
        else:
            found.setdefault((checkpoint.run, checkpoint.step), []).append(checkpoint)
    if not found:
        raise unusable[0] if unusable else InputError("Give at least one checkpoint, or a folder that holds some.")
    for cause in unusable:
        pass_over(cause)
    distinct = [checkpoint for group in found.values() for checkpoint in _without_copies(group)]
    return sorted(distinct, key=lambda each: (each.training_seed or 0, each.run, each.step, each.branch.started))


def ends_the_command(error: UnusableCheckpoint, checkpoint: Checkpoint, ranks: int) -> bool:
    """Whether the others cannot go on without this checkpoint: the user named a bad file, or ranks share the work."""
    return ranks > 1 or (checkpoint.is_named and not isinstance(error, ChangedCheckpoint))


def pass_over(error: object) -> None:
    """Warn that a checkpoint gets no score."""
    warnings.warn(f"{str(error).rstrip('.')}. It is passed over.", stacklevel=2)


def identify(path: Path, name: str | None = None, any_format: bool = True, saved_at: Path | None = None) -> Checkpoint:
    """What a checkpoint records of itself. For the rest, the path that it was first saved at stands in."""
    if path.name == BEST_NAME and path.with_name(WATCH_FILE).exists() and (best := WatchState.read(path.parent).best):
        saved_at = path.parent / best["origin"]
    saved_at = (saved_at or path).resolve()
    for _ in range(3):  # a running job may be writing it
        try:
            status, contents, digest = _status(path), peek(path, any_format), digest_of(_bytes(path))
            if status == _status(path):
                break
        except FileNotFoundError:
            raise ChangedCheckpoint(f"{path} has been deleted.") from None
    else:
        raise ChangedCheckpoint(f"{path} is overwritten faster than it can be read.")
    recorded, (guessed, step) = origin_of(contents, name), guess(contents, saved_at)
    origin = recorded or replace(guessed, branch=replace(guessed.branch, started=path.stat().st_mtime))
    logged, way = callback_state(contents, name).get("logged", {}), contents.get(ORIGIN, {}).get("folder")
    return Checkpoint(
        path,
        digest,
        origin.run,
        step,
        origin.training_seed,
        origin.branch if origin.branch.id else Branch(recipe=guessed.branch.recipe),
        has_run_id=bool(recorded),
        logged=logged if logged.get("step") == step else {},
        folders=(*([(saved_at.parent / way).resolve()] if way else []), *saved_at.parents[:2]),
        curve_step=_batches_trained(contents) or step,
        status=status,
    )


def guess(contents: dict[str, Any], saved_at: Path) -> tuple[Origin, int]:
    """A checkpoint's step, and its origin as far as its hyperparameters and its path show it."""
    # The end of the path alone: further up, a number is a job's or a date.
    *above, _ = parts = saved_at.parts
    head, tail = "/".join(above[:-2]), "/".join(["", *parts[-3:]])
    # A bare number may as well be a seed.
    steps = [each for each in _STEP.finditer(tail) if each[1] or contents.get("global_step") in (None, int(each[2]))]
    if step := steps[-1] if steps else None:
        tail = tail[: step.start()] + tail[step.end() :]
    folder, _, file_name = tail.rpartition("/")
    # Paths that differ in nothing but their progress are one run.
    stem = f"{folder}/{re.sub(r'[_.-]', '', _PROGRESS.sub('', file_name))}"
    settings = {"model": contents.get("hyper_parameters", {}), "data": contents.get("datamodule_hyper_parameters", {})}
    recipe = as_recipe(settings) | {PARTIAL: True}
    if "pytorch-lightning_version" in contents:
        recipe["weights"] = sum(
            each.numel() for _, each in members(contents.get("state_dict")) if torch.is_tensor(each)
        )
    else:  # nothing shows that two such files are seeds of one model, unless their paths say so
        recipe["path"] = re.sub("/+", "/", _SEED.sub("seed", f"{folder}/{_PROGRESS.sub('', file_name)}")).strip("/")
    seeds, branch = _SEED.findall(tail), Branch(digest_of([json.dumps(recipe).encode()]), recipe=recipe)
    origin = Origin(digest_of([f"{head}{stem}".encode()]), int(seeds[-1]) if seeds else None, branch)
    return origin, contents.get("global_step", int(step[1] or step[2]) if step else 0)


def read_checkpoint(path: Path, lazy: bool = False, any_objects: bool = False) -> dict[str, Any]:
    """A Lightning checkpoint's contents. Unless ``any_objects``, it may hold objects only where they are not needed."""
    advice = "load it with a function of your own: --load my_module.load"
    try:
        contents = load_checkpoint(path, lazy)
    except Exception as error:
        raise UnreadableCheckpoint(
            f"{path} cannot be read as a checkpoint ({type(error).__name__}). If it is whole and you trust it, {advice}"
        ) from None
    if not isinstance(contents, dict) or not (any_objects or "state_dict" in contents):
        raise UnreadableCheckpoint(
            f"{path} is no Lightning checkpoint, as it has no state_dict. If it is one of yours, {advice}"
        )
    for key, value in () if any_objects else contents.items():
        if not str(key).endswith(_UNUSED) and holds_placeholder(value):
            raise UnreadableCheckpoint(
                f"{path} cannot be read without running code from it: {key!r} holds an object. "
                f"If you trust it, {advice}"
            )
    return contents


def peek(path: Path, any_format: bool = True) -> dict[str, Any]:
    """A checkpoint's contents, with its tensors left on the disk. Empty for a file of another format."""
    try:
        return read_checkpoint(path, lazy=True, any_objects=any_format)
    except UnreadableCheckpoint:
        if any_format:
            return {}
        raise


def named_as_checkpoints(top: Path, with_best: bool = False) -> Iterator[Path]:
    """Every ``*.ckpt`` under a folder. Of a watcher's copies, at most the best."""
    for folder, subfolders, files in os.walk(top):
        if WATCH_FILE in files:
            subfolders.clear()
            files = [name for name in files if with_best and name == BEST_NAME]
        yield from (Path(folder, name) for name in (*files, *subfolders) if name.endswith(".ckpt"))


def weights_digest(path: Path) -> str | None:
    """Of a Lightning checkpoint's ``state_dict`` alone. None for any other file."""
    state = peek(path).get("state_dict")
    return (
        None
        if state is None or holds_placeholder(state)
        else digest_of(_tensor_bytes(each) for pair in leaves(state) for each in pair)
    )


def refuse_if_cut_short(path: Path) -> None:
    """For any loading function: a zip archive without its end, as a killed ``torch.save`` leaves it."""
    with path.open("rb") as file:
        if b"PK\x03\x04".startswith(file.read(4)) and not zipfile.is_zipfile(file):
            raise UnreadableCheckpoint(f"{path} is damaged: it was not written to its end")


def refuse_if_sharded(folder: Path) -> None:
    if folder.suffix == ".ckpt" and (folder / ".metadata").exists():
        raise InputError(
            f"{folder} is a sharded checkpoint, which cannot be read without running code from it. Save whole ones, "
            "with FSDPStrategy(state_dict_type='full') or ModelParallelStrategy(save_distributed_checkpoint=False), "
            "or join it with `python -m lightning.pytorch.utilities.consolidate_checkpoint`."
        )


def digest_of(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:12]


def _files(path: Path, any_format: bool) -> list[Path]:
    if not path.exists():
        raise InputError(f"There is no checkpoint or folder at {path}.")
    named = sorted(named_as_checkpoints(path, with_best=True))
    inside = [file for file in named if file.is_file()]
    for folder in () if any_format or inside else (path, *named):
        refuse_if_sharded(folder)
    if path.is_dir() and not inside and not any_format:
        raise InputError(f"{path} holds no .ckpt file, at any depth.")
    return inside or [path]


def _without_copies(group: list[Checkpoint]) -> list[Checkpoint]:
    """One of each set of weights among the checkpoints of a run's step: a full one, where there is one."""
    if len({each.digest for each in group}) == 1:
        return group[:1]
    kept: dict[str, Checkpoint] = {}
    for each in sorted(group, key=lambda each: "optimizer_states" not in peek(each.path)):
        kept.setdefault(weights_digest(each.path) or each.digest, each)
    return list(kept.values())


def _batches_trained(contents: dict[str, Any]) -> int | None:
    """Under manual optimization, Lightning's curves count batches, while ``global_step`` counts each optimizer's."""
    loop = contents.get("loops", {}).get("fit_loop", {})
    is_manual = loop.get("epoch_loop.manual_optimization.optim_step_progress", {}).get("total", {}).get("completed")
    return loop["epoch_loop.batch_progress"]["total"]["processed"] if is_manual else None


def _all_files(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def _status(path: Path) -> object:
    return [
        (each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, _all_files(path))
    ]


def _bytes(path: Path) -> Iterator[bytes]:
    for file in _all_files(path):
        with file.open("rb") as stream:
            while chunk := stream.read(1 << 20):
                yield chunk


def _tensor_bytes(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return repr(value).encode()
    return value.detach().to_dense().flatten().contiguous().view(torch.uint8).numpy()
