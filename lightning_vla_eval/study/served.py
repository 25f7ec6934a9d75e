"""A policy server in the place of a checkpoint."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import InputError, check_name, is_a
from lightning_vla_eval.evaluation import DistributedContext
from lightning_vla_eval.policy.remote import RemotePolicy
from lightning_vla_eval.records import Branch
from lightning_vla_eval.sim import Suite
from lightning_vla_eval.study.checkpoints import Checkpoint, digest_of
from lightning_vla_eval.study.config import Config, read_config
from lightning_vla_eval.study.plan import Plan, imported, on_test_split


@dataclass(frozen=True)
class ServedWeights(Checkpoint):
    """The weights behind a server. They cannot be read, so the user's name for them stands for their bytes."""

    is_served = True

    def check_unchanged(self) -> None:
        """There is no file. A server that is replaced breaks its connections, which ends the work."""


def are_servers(arguments: Sequence[str]) -> bool:
    """Whether a command was given addresses in place of paths."""
    found = ["://" in each for each in arguments]
    if any(found) and not all(found):
        raise InputError("Give either servers or checkpoints, and not both.")
    return any(found)


def make_served_plan(
    urls: Sequence[str],
    weights: str,
    config: str | os.PathLike[str] | None = None,
    *,
    inputs: str | None = None,
    suite: Suite | None = None,
    name: str | None = None,
    team: DistributedContext | None = None,
    **connection: Any,
) -> tuple[Plan, RemotePolicy]:
    """Plan as :func:`make_plan` does, for one policy on these servers. Close the policy afterwards.

    Args:
        weights: a name for what the servers hold. Stored episodes are reused only under the same name, inputs and
            metadata, at any address.
        config: gives the held-out data and the rollouts. Its model, policy and precision are left aside.
        inputs: a preset's name or a function's import path; by default ``openpi_libero`` on LIBERO, else ``plain``.
        suite, name, team: as in :func:`make_plan`.
        connection: ``api_key``, ``in_flight`` and ``timeout``, as in :class:`RemotePolicy`.
    """
    check_name("weights", weights)
    own = read_config(Path(config).expanduser(), name) if config else Config()
    own = replace(own, model=None, trainer={key: value for key, value in own.trainer.items() if key != "precision"})
    rollouts = on_test_split(own.summary.rollouts, suite)
    inputs = inputs or ("openpi_libero" if rollouts and is_a(rollouts.suite, "Libero") else "plain")
    policy = RemotePolicy(urls, inputs=imported("--inputs", inputs) if "." in inputs else inputs, **connection)
    digest = digest_of([repr((weights, inputs, policy.metadata())).encode()])
    branch = Branch(digest, recipe={"weights": weights, "inputs": inputs})
    served = ServedWeights(Path(weights), digest, digest, 0, None, branch, has_run_id=True)
    team = team or DistributedContext()
    plan = Plan({served: own}, rollouts, own.summary.empty_result.name, lambda _: policy, accelerator="cpu", team=team)
    return plan, policy
