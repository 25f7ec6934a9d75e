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

from lightning_vla_eval.study.checkpoints import digest_of, identify, named_as_checkpoints, refuse_if_sharded

#: A file that is no whole archive and has stood still for this long is not being written.
_SETTLED_SECONDS = 30.0


class CheckpointQueue:
    """A folder of copies that wait for their turn. In a ``with`` block, a thread fills it while others are evaluated.

    A copy's name stands for one version of one file.

    Args:
        source: where ``.ckpt`` files appear, at any depth.
        handled: the names of copies that need not be made again.
        backlog: the most copies at a time. Further checkpoints are left where they are until there is room.
    """

    def __init__(self, source: Path, folder: Path, handled: Collection[str], backlog: int, poll: float) -> None:
        self._source, self._folder, self._backlog, self._poll = source, folder, backlog, poll
        self._known = {*handled, *(copy.name for copy in folder.glob("*.ckpt"))}
        self._steps: dict[str, int] = {}
        #: The checkpoints for which there was no room.
        self._left: dict[str, Path] = {}
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_collecting, daemon=True)

    def __enter__(self) -> "CheckpointQueue":
        self._folder.mkdir(parents=True, exist_ok=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()

    def next(self) -> Path | None:
        """The copy with the lowest step. It stays until it is removed."""
        with self._lock:
            if not any(self._folder.glob("*.ckpt")):
                self._collect()
            copies = self._folder.glob("*.ckpt")
            return min(copies, key=lambda copy: self._order(copy.name, copy, self.origin(copy)), default=None)

    def _keep_collecting(self) -> None:
        while not self._is_over.wait(self._poll):
            with self._lock:
                try:
                    self._collect()
                except (OSError, ValueError) as error:  # next() raises it, once the waiting copies are done
                    warnings.warn(f"A checkpoint could not be copied: {error}", stacklevel=1)

    def origin(self, copy: Path) -> Path:
        return self._source / os.fsdecode(copy.with_suffix(".origin").read_bytes())

    def remove(self, copy: Path) -> None:
        copy.unlink(missing_ok=True)
        copy.with_suffix(".origin").unlink(missing_ok=True)

    def _collect(self) -> None:
        new = {name: file for file in self._files() if (name := self._name(file)) and name not in self._known}
        for name in self._left.keys() - new.keys():
            warnings.warn(
                f"{self._left[name]} was deleted or replaced while the backlog was full, and gets no score. "
                "Raise --backlog, play fewer episodes, or have the Trainer keep more.",
                stacklevel=1,
            )
        room = max(0, self._backlog - len(list(self._folder.glob("*.ckpt"))))
        whole = [name for name, file in new.items() if name in self._left or _is_whole(file)]
        whole.sort(key=lambda name: self._order(name, new[name], new[name]))
        self._left = {name: new[name] for name in whole[room:]}
        for name in whole[:room]:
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
        try:
            status = status or file.stat()
        except FileNotFoundError:
            return None
        version = f"{file.relative_to(self._source)} {status.st_size} {status.st_mtime_ns}"
        return f"{digest_of([os.fsencode(version)])}_{file.name[-100:]}"

    def _order(self, name: str, file: Path, origin: Path) -> tuple[int, str]:
        """TensorBoard drops a curve's later points when an earlier step follows them."""
        if name not in self._steps:
            self._steps[name] = identify(file, origin).step
        return self._steps[name], name


def _is_whole(file: Path) -> bool:
    """``torch.save`` writes a zip archive, whose directory comes last."""
    try:
        return zipfile.is_zipfile(file) or time.time() - file.stat().st_mtime > _SETTLED_SECONDS
    except FileNotFoundError:
        return False
