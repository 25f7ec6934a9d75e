"""Copies a running job's checkpoints as they appear, before the Trainer can delete or overwrite them."""

import os
import shutil
import threading
import time
import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

from lightning_vla_eval.study.checkpoints import digest_of, named_as_checkpoints, refuse_if_sharded, step_of

#: A file that is no whole archive and has stood still for this long is not being written.
_SETTLED_SECONDS = 30.0


class Inbox:
    """A folder of copies that wait for their turn. In a ``with`` block, a thread fills it while others are evaluated.

    A copy's name stands for one version of one file, and ends in that file's name.

    Args:
        source: where ``.ckpt`` files appear, at any depth.
        handled: the names of copies that need not be made again.
        backlog: the most copies at a time. Further checkpoints are left where they are until there is room.
    """

    def __init__(self, source: Path, folder: Path, handled: Collection[str], backlog: int, poll: float) -> None:
        self._source, self._folder, self._backlog, self._poll = source, folder, backlog, poll
        self._known = {*handled, *(copy.name for copy in folder.glob("*.ckpt"))}
        self._steps: dict[str, int] = {}
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_collecting, daemon=True)

    def __enter__(self) -> "Inbox":
        self._folder.mkdir(parents=True, exist_ok=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()

    def next(self) -> Path | None:
        """The copy with the lowest step. It stays until the caller moves or deletes it."""
        with self._lock:
            if not any(self._folder.glob("*.ckpt")):
                self._collect()
            return min(self._folder.glob("*.ckpt"), key=lambda copy: self._order(copy, copy.name), default=None)

    def _keep_collecting(self) -> None:
        while not self._is_over.wait(self._poll):
            with self._lock:
                try:
                    self._collect()
                except (OSError, ValueError) as error:  # next() raises it, once the waiting copies are done
                    warnings.warn(f"A checkpoint could not be copied: {error}", stacklevel=1)

    def _collect(self) -> None:
        new = [(file, name) for file in self._files() if (name := self._name(file)) and name not in self._known]
        room = max(0, self._backlog - len(list(self._folder.glob("*.ckpt"))))
        whole = [(file, name) for file, name in new if _is_whole(file)] if room else []
        for file, name in sorted(whole, key=lambda each: self._order(*each))[:room]:
            draft = self._folder / "copy.draft"
            try:
                with file.open("rb") as stream, draft.open("wb") as copy:
                    before = _version(os.fstat(stream.fileno()))
                    shutil.copyfileobj(stream, copy, 1 << 22)
                    is_intact = before == _version(os.fstat(stream.fileno()))
                    os.fsync(copy.fileno())
                # An open file outlives its deletion, but not a write in place.
                if is_intact and name == self._name(file, before):
                    draft.replace(self._folder / name)
                    self._known.add(name)
            except FileNotFoundError:
                pass
            finally:
                draft.unlink(missing_ok=True)

    def _files(self) -> Iterator[Path]:
        for path in named_as_checkpoints(self._source):
            refuse_if_sharded(path)
            if path.is_file():
                yield path

    def _name(self, file: Path, version: str | None = None) -> str | None:
        try:
            identity = f"{file.relative_to(self._source)} {version or _version(file.stat())}"
        except FileNotFoundError:
            return None
        return f"{digest_of([os.fsencode(identity)])}_{file.name}"

    def _order(self, file: Path, name: str) -> tuple[int, str]:
        """TensorBoard drops a curve's later points when an earlier step follows them."""
        if name not in self._steps:
            self._steps[name] = step_of(file)
        return self._steps[name], name


def _version(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def _is_whole(file: Path) -> bool:
    """``torch.save`` writes a zip archive, whose directory comes last."""
    try:
        return zipfile.is_zipfile(file) or time.time() - file.stat().st_mtime > _SETTLED_SECONDS
    except FileNotFoundError:
        return False
