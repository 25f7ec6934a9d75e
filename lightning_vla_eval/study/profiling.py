"""Times a checkpoint's policy as a robot would call it: on one observation at a time."""

import os
from dataclasses import replace
from typing import Any

from lightning_vla_eval.evaluation import DistributedContext
from lightning_vla_eval.evaluation.rollout.profiling import Profile, profile_loop
from lightning_vla_eval.study.loading import CheckpointLoader
from lightning_vla_eval.study.plan import Plan


def profile_checkpoint(plan: Plan, steps: int) -> Profile:
    """Play this many control steps with the plan's first checkpoint, in this process."""
    plan, rollouts = replace(plan, max_examples=0, team=DistributedContext()), plan.required_rollouts()

    def time_loop(_: object, policy: Any, context: Any) -> Profile:
        os.environ.update(rollouts.suite.worker_environment(0))  # this process stands in for a worker
        return profile_loop(rollouts, policy, steps, context)

    return CheckpointLoader(None).run(plan, next(iter(plan.configs)), time_loop)
