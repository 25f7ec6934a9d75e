"""The evaluator, with its checks, its held-out pass and its rollouts. None of it needs a Trainer."""

from lightning_vla_eval.evaluation.distributed import DistributedContext
from lightning_vla_eval.evaluation.evaluator import Evaluator
from lightning_vla_eval.evaluation.held_out.examples import Example, split_by_episode
from lightning_vla_eval.evaluation.inference import InferenceContext
from lightning_vla_eval.evaluation.result import Result
from lightning_vla_eval.evaluation.rollout.runner import RolloutRunner, run_rollouts
from lightning_vla_eval.evaluation.rollout.settings import Rollouts

__all__ = [
    "DistributedContext",
    "Evaluator",
    "Example",
    "InferenceContext",
    "Result",
    "RolloutRunner",
    "Rollouts",
    "run_rollouts",
    "split_by_episode",
]
