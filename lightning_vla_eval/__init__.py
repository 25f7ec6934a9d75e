"""Held-out action scores and factored MuJoCo rollouts for vision-language-action policies."""

from typing import TYPE_CHECKING

from lightning_vla_eval._lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_vla_eval.callback import VLAEvalCallback
    from lightning_vla_eval.evaluation import (
        Evaluator,
        Example,
        RolloutRunner,
        Rollouts,
        run_rollouts,
        split_by_episode,
    )
    from lightning_vla_eval.metrics import (
        ActionMSE,
        EnergyScore,
        ReverseKL,
        RobustActionError,
        SampleSpread,
        VelocityLoss,
    )
    from lightning_vla_eval.policy import FlowPolicy, PerEpisode, Policy, RemotePolicy, SamplerPolicy, share_weights
    from lightning_vla_eval.records import Episode, read_records
    from lightning_vla_eval.report.writer import RunWriter
    from lightning_vla_eval.sim import Condition, Environment, Scene, Start, Suite, Task
    from lightning_vla_eval.suites import check_suite

__all__ = [
    "ActionMSE",
    "Condition",
    "EnergyScore",
    "Environment",
    "Episode",
    "Evaluator",
    "Example",
    "FlowPolicy",
    "PerEpisode",
    "Policy",
    "RemotePolicy",
    "ReverseKL",
    "RobustActionError",
    "RolloutRunner",
    "Rollouts",
    "RunWriter",
    "SampleSpread",
    "SamplerPolicy",
    "Scene",
    "Start",
    "Suite",
    "Task",
    "VLAEvalCallback",
    "VelocityLoss",
    "check_suite",
    "read_records",
    "run_rollouts",
    "share_weights",
    "split_by_episode",
]

_EXPORTS = {
    "callback": "VLAEvalCallback",
    "evaluation": "Evaluator Example RolloutRunner Rollouts run_rollouts split_by_episode",
    "metrics": "ActionMSE EnergyScore ReverseKL RobustActionError SampleSpread VelocityLoss",
    "policy": "FlowPolicy PerEpisode Policy RemotePolicy SamplerPolicy share_weights",
    "records": "Episode read_records",
    "report.writer": "RunWriter",
    "sim": "Condition Environment Scene Start Suite Task",
    "suites": "check_suite",
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}
__getattr__, __dir__ = lazy_exports(__name__, _HOMES)
