"""What decides a checkpoint's results, as JSON values. Stored results are reused only where it is the same."""

import inspect
import json
import pkgutil
import re
from pathlib import Path
from typing import Any

from lightning_vla_eval.evaluation import Rollouts
from lightning_vla_eval.sim.records import library_versions
from lightning_vla_eval.study.checkpoints import Checkpoint, digest_of
from lightning_vla_eval.study.config import Config


def identity_of(
    checkpoint: Checkpoint, config: Config, rollouts: Rollouts | None, load: object, max_examples: int | None
) -> dict[str, Any]:
    model, data, callback = (part.described if part else {} for part in (config.model, config.data, config.callback))
    options = dict(callback.get("init_args", {}))
    # As written, too: a suite may leave arguments out of its protocol.
    options["rollouts"] = {key: (options.get("rollouts") or {}).get(key) for key in ("suite", "prepare")}
    code = [
        load,
        model.get("class_path"),
        data.get("class_path"),
        options.get("policy"),
        options.get("unpack"),
    ]
    identity = {
        "the checkpoint's digest": checkpoint.digest,
        "model": model,
        "data": data,
        "callback": options,
        "trainer": config.trainer,
        "max_examples": max_examples,
        "code": [_source(each) for each in code if each],
        "versions": library_versions(),
    }
    return json.loads(json.dumps(identity | protocol_of(rollouts), default=str))


def protocol_of(rollouts: Rollouts | None) -> dict[str, Any]:
    if rollouts is None:
        return {}
    suite = rollouts.suite
    return {
        "suite": _source(type(suite)),
        "the suite's settings": suite.protocol(),
        "tasks": [task.name for task in suite.tasks],
        "conditions": rollouts.condition_names,
        "the conditions' digest": digest_of(_without_addresses(each).encode() for each in suite.conditions),
        "prepare": rollouts.prepare and _source(rollouts.prepare),
    } | {key: getattr(rollouts, key) for key in ("split", "seed", "execute", "max_batch")}


def _without_addresses(value: object) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))


def _source(code: Any) -> str:
    """A function's or class's name with a digest of its file, so that mending it voids its results."""
    code = code["class_path"] if isinstance(code, dict) else code
    code = pkgutil.resolve_name(code) if isinstance(code, str) else code
    code = code if hasattr(code, "__qualname__") else type(code)
    file = Path(getattr(inspect.getmodule(code), "__file__", None) or "")
    return f"{code.__qualname__} {digest_of([file.read_bytes()]) if file.is_file() else ''}"
