"""Joins the processes that ``torchrun`` or ``srun`` started."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment, TorchElasticEnvironment

from lightning_vla_eval.evaluation.distributed import DistributedContext, LostContact

#: How long a rank that is done waits for the slowest. One whose process has died is noticed at once.
_LONGEST_WAIT = timedelta(hours=24)


@contextmanager
def launched_team() -> Iterator[DistributedContext]:
    """Join the processes that ``torchrun`` or ``srun`` started, for as long as the block lasts.

    Yields:
        The context to pass as ``make_plan(team=...)``. Without a launcher, it is this process alone.

    Example:
        >>> with launched_team() as team:
        ...     team.size
        1
    """
    cluster = detect_cluster()
    if cluster is None:
        yield DistributedContext()
        return
    os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    # Gloo on GPUs too: only records pass between the ranks.
    dist.init_process_group("gloo", rank=cluster.global_rank(), world_size=cluster.world_size(), timeout=_LONGEST_WAIT)
    try:
        yield DistributedContext.detect()
    except LostContact as error:
        raise LostContact(f"{error} Every episode that has ended is kept: repeat the command to go on.") from None
    finally:
        # Gloo's thread needs the GIL to free its last tensors, and torch 2.2 holds the GIL while it joins that thread.
        time.sleep(0.2)
        dist.destroy_process_group()


def detect_cluster() -> ClusterEnvironment | None:
    """What started this process as one of several."""
    if TorchElasticEnvironment.detect():
        return cluster if (cluster := TorchElasticEnvironment()).world_size() > 1 else None
    # A batch script has its job's variables too, but only srun starts the other tasks.
    is_script = os.environ.get("ENVIRONMENT") == "BATCH" or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1" if is_script else os.environ.get("SLURM_NTASKS", "1"))
    return _AnyLayout() if int(tasks) > 1 and "SLURM_PROCID" in os.environ else None


class _AnyLayout(SLURMEnvironment):
    @staticmethod
    def _validate_srun_variables() -> None:
        """A Trainer needs equally many tasks on each node. An evaluation does not."""
