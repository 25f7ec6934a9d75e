"""Copies a running job's checkpoints as they appear, before the Trainer can delete or overwrite them."""

import os
import shutil
import threading
import time
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from lightning_vla_eval.study.checkpoints import digest_of, guess, named_as_checkpoints, peek, refuse_if_sharded

#: A file that is not a complete zip archive counts as fully written once it has not changed for this long.
_SETTLED_SECONDS = 30.0


class CheckpointQueue:
    """A queue of copies of a run's checkpoints, kept in a folder. In a ``with`` block, a thread fills it.

    A copy's name holds a digest of the file's path, size and modification time, so an overwritten file is copied again.

    Args:
        source: where ``.ckpt`` files appear, at any depth.
        folder: where the copies are kept.
        handled: the names of copies that need not be made again.
        backlog: the most copies at a time. Further checkpoints are left where they are until there is room.
        poll: seconds between two scans of ``source``.

    Attributes:
        held_back: copies that are kept, but are not given out and take no room in the backlog.
    """

    def __init__(self, source: Path, folder: Path, handled: Collection[str], backlog: int, poll: float) -> None:
        self._source, self._folder, self._backlog, self._poll = source, folder, backlog, poll
        self._known = {*handled, *(copy.name for copy in folder.glob("*.ckpt"))}
        self.held_back: set[Path] = set()
        self._steps: dict[str, int] = {}
        #: The checkpoints for which there was no room.
        self._deferred: dict[str, Path] = {}
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_collecting, daemon=True)

    def __enter__(self) -> "CheckpointQueue":
        self._folder.mkdir(parents=True, exist_ok=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def next(self) -> Path | None:
        """The copy with the lowest step, or None. It stays in the queue until :meth:`remove` is called."""
        with self._lock:
            if not self._copies():
                self._collect()
            copies = self._copies()
            return min(copies, key=lambda copy: self._order(copy.name, copy, self.origin(copy)), default=None)

    def origin(self, copy: Path) -> Path:
        """The path of the checkpoint that a copy was made from."""
        return self._source / os.fsdecode(copy.with_suffix(".origin").read_bytes())

    def remove(self, copy: Path) -> None:
        """Delete a copy that has been evaluated."""
        copy.unlink(missing_ok=True)
        copy.with_suffix(".origin").unlink(missing_ok=True)

    def _copies(self) -> list[Path]:
        return [copy for copy in self._folder.glob("*.ckpt") if copy not in self.held_back]

    def _keep_collecting(self) -> None:
        while not self._stop.wait(self._poll):
            with self._lock:
                try:
                    self._collect()
                except (OSError, ValueError) as error:  # next() raises it, once the waiting copies are done
                    warnings.warn(f"A checkpoint could not be copied: {error}", stacklevel=1)

    def _collect(self) -> None:
        """Copy the new checkpoints that fit into the backlog, the lowest steps first."""
        new = {name: file for file in self._files() if (name := self._name(file)) and name not in self._known}
        for name in self._deferred.keys() - new.keys():
            warnings.warn(
                f"{self._deferred[name]} was deleted or replaced while the backlog was full, and gets no score. "
                "Raise --backlog, play fewer episodes, or have the Trainer keep more.",
                stacklevel=1,
            )
        room = max(0, self._backlog - len(self._copies()))
        complete = [name for name, file in new.items() if name in self._deferred or _is_complete(file)]
        complete.sort(key=lambda name: self._order(name, new[name], new[name]))
        self._deferred = {name: new[name] for name in complete[room:]}
        for name in complete[:room]:
            with suppress(FileNotFoundError):
                self._copy(new[name], name)

    def _copy(self, file: Path, name: str) -> None:
        draft = self._folder / "copy.draft"
        try:
            with file.open("rb") as stream, draft.open("wb") as copy:
                shutil.copyfileobj(stream, copy, 1 << 22)
                # An open file outlives its deletion, but not a write in place.
                if name != self._name(file, os.fstat(stream.fileno())):
                    return
                copy.flush()
                os.fsync(copy.fileno())
            (self._folder / name).with_suffix(".origin").write_bytes(os.fsencode(file.relative_to(self._source)))
            draft.replace(self._folder / name)
            self._known.add(name)
        finally:
            draft.unlink(missing_ok=True)

    def _files(self) -> Iterator[Path]:
        for path in named_as_checkpoints(self._source):
            refuse_if_sharded(path)
            if path.is_file():
                yield path

    def _name(self, file: Path, status: os.stat_result | None = None) -> str | None:
        """The name of the copy of this version of a file, or None if the file is gone."""
        try:
            status = status or file.stat()
        except FileNotFoundError:
            return None
        version = f"{file.relative_to(self._source)} {status.st_size} {status.st_mtime_ns}"
        return f"{digest_of([os.fsencode(version)])}_{file.name[-100:]}"

    def _order(self, name: str, file: Path, origin: Path) -> tuple[int, str]:
        """A sort key by step: TensorBoard drops a curve's later points when an earlier step follows them."""
        if name not in self._steps:
            self._steps[name] = guess(peek(file), origin.resolve())[1]
        return self._steps[name], name


def _is_complete(file: Path) -> bool:
    """Whether a file is fully written. ``torch.save`` writes a zip archive, whose directory comes last."""
    try:
        return zipfile.is_zipfile(file) or time.time() - file.stat().st_mtime > _SETTLED_SECONDS
    except FileNotFoundError:
        return False
