"""Finds saved checkpoints, and says which run and step each belongs to."""

import hashlib
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.policy.batches import leaves
from lightning_vla_eval.policy.checkpoints import load_checkpoint
from lightning_vla_eval.records.files import WATCH_FILE
from lightning_vla_eval.study.watch_state import BEST_NAME, WatchState

_STEP = re.compile(r"(?:step|iter|checkpoint|ckpt)[=_-]?(\d+)|(?<=/)(\d{3,})(?=/|\.\w+$|$)")
_SEED = re.compile(r"seed[=_-]?(\d+)")
#: What else differs between the names of one run's checkpoints.
_PROGRESS = re.compile(r"epoch[=_-]?\d+|\w+=-?\d+\.\d+|\blast\b")


class UnreadableCheckpoint(InputError):
    """A file that is damaged, or is no Lightning checkpoint of plain weights."""


class Identity(NamedTuple):
    """What a checkpoint says of itself. The fields are those of :class:`Checkpoint`."""

    run: str
    step: int
    training_seed: int | None
    has_run_id: bool
    logged_scores: dict[str, float]


@dataclass(frozen=True)
class Checkpoint:
    """One set of weights on disk. ``run``, ``step`` and ``training_seed`` are as in ``Evaluation``.

    Attributes:
        digest: of the file, or of the files in the folder.
        has_run_id: whether the callback recorded the run in it.
        logged_scores: the held-out scores that the callback recorded in it for this step.
    """

    path: Path
    digest: str
    run: str
    step: int
    training_seed: int | None
    has_run_id: bool = field(default=False, compare=False)
    logged_scores: dict[str, float] = field(default_factory=dict, compare=False, repr=False)


def find_checkpoints(paths: Iterable[str | os.PathLike[str]], name: str | None, any_format: bool) -> list[Checkpoint]:
    """The checkpoints at these paths, by run and step. Copies of one, such as ``last.ckpt``, count once.

    Args:
        name: of the callback whose run id is taken, where a checkpoint holds several.
        any_format: the user loads them, so a file need not be Lightning's and a folder may be one checkpoint.
    """
    files = dict.fromkeys(file for path in paths for file in _files(Path(path).expanduser(), any_format))
    if not files:
        raise InputError("Give at least one checkpoint, or a folder that holds some.")
    found: dict[tuple[str, int], Checkpoint] = {}
    for file in files:
        checkpoint = _describe(file, name, any_format)
        first = found.setdefault((checkpoint.run, checkpoint.step), checkpoint)
        if first.digest != checkpoint.digest and not _have_equal_weights(first.path, file):
            raise InputError(
                f"{first.path} and {file} both stand for step {first.step} of one run, but hold different weights. "
                "Give one of them at a time."
            )
    return sorted(found.values(), key=lambda each: (each.training_seed or 0, each.run, each.step))


def read_checkpoint(path: Path, lazy: bool = False) -> dict[str, Any]:
    """A Lightning checkpoint's contents."""
    try:
        contents = load_checkpoint(path, lazy)
    except Exception as error:
        cause = re.search(r"Unsupported global: GLOBAL \S+", str(error))
        raise UnreadableCheckpoint(
            f"{path} cannot be read as a checkpoint of plain weights ({cause[0] if cause else type(error).__name__}). "
            "If it is whole and you trust it, load it with a function of your own: --load my_module.load"
        ) from None
    if not isinstance(contents, dict) or "state_dict" not in contents:
        raise UnreadableCheckpoint(
            f"{path} is no Lightning checkpoint: it has no state_dict. Give --load my_module.load"
        )
    return contents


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
    return None if state is None else digest_of(_tensor_bytes(each) for pair in leaves(state) for each in pair)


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


def _describe(path: Path, name: str | None, any_format: bool) -> Checkpoint:
    is_best = path.name == BEST_NAME and path.with_name(WATCH_FILE).exists()
    best = WatchState.read(path.parent).best if is_best else None
    origin = path.parent / best["origin"] if best else path
    return Checkpoint(path, digest_of(_bytes(path)), *identify(path, origin, name, any_format))


def identify(path: Path, origin: Path, name: str | None = None, any_format: bool = True) -> Identity:
    """What the contents say of a checkpoint, or else the path that it was first saved at."""
    contents = peek(path, any_format)
    # The end of the path alone: further up, a number is a job's or a date.
    *above, _ = parts = origin.resolve().parts
    head, tail = "/".join(above[:-2]), "/".join(["", *parts[-3:]])
    # A bare number may as well be a seed.
    steps = [each for each in _STEP.finditer(tail) if each[1] or contents.get("global_step") in (None, int(each[2]))]
    step = steps[-1] if steps else None
    if step:
        tail = tail[: step.start()] + tail[step.end() :]
    folder, _, file_name = tail.rpartition("/")
    # Only for what the callback did not record: paths that differ in nothing but their progress are one run.
    run = digest_of([f"{head}{folder}/{re.sub(r'[_.-]', '', _PROGRESS.sub('', file_name))}".encode()])
    seeds = _SEED.findall(tail)
    state = callback_state(contents, name)
    logged = state.get("logged", {})
    return Identity(
        state.get("run", run),
        contents.get("global_step", int(step[1] or step[2]) if step else 0),
        state.get("training_seed", int(seeds[-1]) if seeds else None),
        has_run_id=bool(state),
        logged_scores=logged.get("scores", {}) if logged.get("step") == contents.get("global_step") else {},
    )


def peek(path: Path, any_format: bool = True) -> dict[str, Any]:
    """A Lightning checkpoint's contents, with its tensors left on the disk. Empty for a file of another format."""
    try:
        return read_checkpoint(path, lazy=True)
    except UnreadableCheckpoint:
        if any_format:
            return {}
        raise


def callback_state(contents: dict[str, Any], name: str | None) -> dict[str, Any]:
    """What the callback with this name stored in a checkpoint, or else any other of ours."""
    states = {
        str(key): state
        for key, state in contents.get("callbacks", {}).items()
        if isinstance(state, dict) and {"run", "training_seed"} <= state.keys()
    }
    named = [state for key, state in states.items() if key.endswith(repr({"name": name}))]
    return next(iter([*named, *states.values()]), {})


def _bytes(path: Path) -> Iterator[bytes]:
    for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
        with file.open("rb") as stream:
            while chunk := stream.read(1 << 20):
                yield chunk


def _have_equal_weights(one: Path, other: Path) -> bool:
    return (digest := weights_digest(one)) is not None and digest == weights_digest(other)


def _tensor_bytes(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return repr(value).encode()
    return value.detach().to_dense().flatten().contiguous().view(torch.uint8).numpy()
