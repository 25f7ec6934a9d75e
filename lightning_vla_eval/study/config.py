"""Reads what an evaluation needs from the config that ``fit`` takes, and builds nothing else that it names."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pytorch_lightning
import yaml
from jsonargparse import ArgumentError, ArgumentParser
from lightning import pytorch

from lightning_vla_eval._arguments import InputError, instantiate
from lightning_vla_eval.evaluation import Evaluator, Result, Rollouts

#: The Trainer's options that change a score.
_TRAINER_OPTIONS = ("precision", "limit_val_batches")
#: Those that a module or its data may ask the Trainer for.
_SCHEDULE = ("max_steps", "max_epochs", "accumulate_grad_batches", "reload_dataloaders_every_n_epochs")
_CALLBACK = "VLAEvalCallback"


class CallbackSettings(Protocol):
    """What the commands use of a config's ``VLAEvalCallback``. Its hooks never run here."""

    policy: Callable[[Any], Any] | None
    name: str | None
    action_scale: Any

    def make_evaluator(self, **changes: Any) -> Evaluator: ...


class CallbackSummary(NamedTuple):
    """A callback's rollouts, and a result without numbers that knows its name and its keys' modes."""

    rollouts: Rollouts | None
    empty_result: Result


class _DefaultSettings:
    policy: Callable[[Any], Any] | None = None
    name: str | None = None
    action_scale: Any = "auto"
    make_evaluator: Any = staticmethod(Evaluator)


class Section:
    """One ``class_path`` with its ``init_args``. ``described`` has the defaults filled in."""

    def __init__(self, key: str, base: str, value: Any, file: Path) -> None:
        if not isinstance(value, str) and not (isinstance(value, dict) and "class_path" in value):
            raise InputError(f"In {file}, {key} needs a class_path, as for `lightning-vla-eval fit`.")
        self._parser = ArgumentParser(exit_on_error=False)
        self._parser.add_subclass_arguments(
            (getattr(pytorch, base), getattr(pytorch_lightning, base)), key, fail_untyped=False
        )
        try:
            # As text, since the parser reads numbers such as 3e-4 that plain YAML takes for words.
            self._key, self._parsed = key, self._parser.parse_string(yaml.safe_dump({key: value}))
        except ArgumentError as error:
            raise InputError(f"In {file}: {error}") from None
        self.described: dict[str, Any] = yaml.safe_load(self._parser.dump(self._parsed))[key]

    def build(self) -> Any:
        return instantiate(self._parser, self._parsed)[self._key]


@dataclass(frozen=True)
class Config:
    """The parts of a config that decide a checkpoint's scores. The default stands for no file at all."""

    model: Section | None = None
    data: Section | None = None
    callback: Section | None = None
    trainer: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    file: Path | None = None
    schedule: dict[str, int] = field(default_factory=dict)

    def build_callback(self) -> CallbackSettings:
        """The config's callback, or the defaults where it has none."""
        return self.callback.build() if self.callback else _DefaultSettings()

    @cached_property
    def summary(self) -> CallbackSummary:
        """What planning needs of the callback. Building one also builds its suite and any loader that it names."""
        evaluator = self.build_callback().make_evaluator()
        return CallbackSummary(evaluator.rollouts, evaluator.empty_result)


def read_config(file: Path, name: str | None) -> Config:
    """Read a config. ``name`` picks the callback where the file has several."""
    try:
        content = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not YAML: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} is no config: expected keys such as model, data and trainer.")
    content = content.get("fit") or content
    trainer, seed = content.get("trainer") or {}, content.get("seed_everything")
    model, data = (
        Section(key, base, content[key], file) if content.get(key) else None
        for key, base in (("model", "LightningModule"), ("data", "LightningDataModule"))
    )
    options = {key: trainer[key] for key in _TRAINER_OPTIONS if trainer.get(key)}
    schedule = {key: trainer[key] for key in _SCHEDULE if type(trainer.get(key)) is int}
    callback = _callback(trainer.get("callbacks") or [], name, file)
    return Config(model, data, callback, options, seed if type(seed) is int else None, file, schedule)


def _callback(entries: Any, name: str | None, file: Path) -> Section | None:
    ours = filter(_is_ours, entries if isinstance(entries, list) else [entries])
    sections = [Section("callback", "Callback", _with_full_path(entry), file) for entry in ours]
    by_name = {section.described.get("init_args", {}).get("name"): section for section in sections}
    if name is None and len(by_name) <= 1:
        return next(iter(sections), None)
    if name not in by_name:
        raise InputError(f"Choose one of the VLAEvalCallbacks in {file} with --name. Their names: {list(by_name)}.")
    return by_name[name]


def _with_full_path(entry: Any) -> Any:
    entry = entry if isinstance(entry, dict) else {"class_path": entry}
    return entry | {"class_path": f"lightning_vla_eval.{_CALLBACK}"} if entry["class_path"] == _CALLBACK else entry


def _is_ours(entry: Any) -> bool:
    path = str(entry.get("class_path") if isinstance(entry, dict) else entry)
    try:
        named = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        # Another callback's package may well be missing here. A slip in our own path must show.
        return path.endswith(_CALLBACK)
    return inspect.isclass(named) and any(parent.__name__ == _CALLBACK for parent in named.__mro__)
