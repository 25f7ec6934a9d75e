"""The schedule of a suite whose tasks are slow to load."""

from collections import Counter, defaultdict, deque

import numpy as np
import pytest

from lightning_vla_eval import run_rollouts
from lightning_vla_eval.evaluation.rollout.scheduler import Scheduler, share
from lightning_vla_eval.sim import Scene, Start
from lightning_vla_eval.sim.simulator import Done, Job, Observed, Reset
from tests.slider import Slider
from tests.toys import noisy_policy, slider


class Heavy(Slider):
    def tasks_per_worker(self):
        return 1


class PaperPool:
    """Workers that simulate nothing. An episode lasts ``length(job)`` chunks."""

    has_played, is_down = True, False

    def __init__(self, size, tasks_per_worker, length):
        self.size, self.tasks_per_worker, self.length = size, tasks_per_worker, length
        self.replies, self.playing, self.tasks = defaultdict(deque), defaultdict(dict), defaultdict(list)
        self.most_tasks, self.events = 0, []

    def send(self, worker, request):
        playing, replies = self.playing[worker], []
        for env, command in request.items():
            if isinstance(command, Reset):
                task = command.job.scene.task
                playing[env] = [task, self.length(command.job) + 1]
                self.most_tasks = max(self.most_tasks, len({task for task, _ in playing.values()}))
                if task not in self.tasks[worker]:
                    self.tasks[worker].append(task)
                    self.events.append(("load", task))
            playing[env][1] -= 1
            replies.append(Observed({}, Start("", "", 0)) if playing[env][1] else Done("timeout", 0, 0.0))
            if not playing[env][1]:
                del playing[env]
        self.replies[worker].append(replies)

    def receive(self, worker):
        self.events.append(("wait", worker))
        return self.replies[worker].popleft()


def jobs_of(tasks, episodes):
    return [Job(Scene(0, "test", str(task), n), "in_distribution") for task in range(tasks) for n in range(episodes)]


def batch_sizes(pool, jobs, simulators):
    sizes = []

    def act(episodes):
        sizes.append(len(episodes))
        return np.zeros((len(episodes), 1, 1))

    assert Counter(episode.job for episode, _ in Scheduler(pool, act, 1, simulators).play(jobs)) == Counter(jobs)
    return sizes


@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize(("workers", "simulators"), [(1, 1), (1, 8), (2, 16), (3, 7), (8, 8), (16, 32)])
def test_every_job_is_played_once_and_no_worker_exceeds_its_tasks(workers, simulators, limit):
    pool = PaperPool(workers, limit, lambda job: int(job.scene.rng().integers(1, 30)))
    batch_sizes(pool, jobs_of(7, 5), simulators)
    assert pool.most_tasks == (limit if simulators > workers else 1)


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_batches_are_full_and_each_task_is_loaded_once(workers):
    pool = PaperPool(workers, 1, lambda job: 5)
    assert set(batch_sizes(pool, jobs_of(8, 16), 16)) == {8}
    assert sum(map(len, pool.tasks.values())) == 8


def test_every_worker_holds_equally_many_episodes():
    assert set(batch_sizes(PaperPool(3, 1, lambda job: 5), jobs_of(3, 8), 14)) == {6}


def test_a_small_task_is_split_between_the_batches():
    assert set(batch_sizes(PaperPool(1, 1, lambda job: 5), jobs_of(3, 6), 16)) == {3}


def test_the_others_play_on_while_a_worker_loads():
    pool = PaperPool(2, 1, lambda job: 2 if job.scene.task == "0" else 40)
    batch_sizes(pool, jobs_of(4, 2), 4)
    after = pool.events[pool.events.index(("load", "2")) :]
    assert pool.tasks[0][:2] == ["0", "2"]
    assert after[:17].count(("wait", 1)) >= 14


def test_ranks_get_equal_numbers_of_jobs_from_few_tasks_that_lie_apart():
    jobs = jobs_of(40, 5)
    assert {job.scene.task for job in share(jobs, 1, 8, by_task=True)} == {"1", "9", "17", "25", "33"}
    shares = [share(jobs, rank, 7, by_task=True) for rank in range(7)]
    assert Counter(job for part in shares for job in part) == Counter(jobs)
    assert {len(part) for part in shares} == {28, 29}
    assert max(len({job.scene.task for job in part}) for part in shares) <= 7


def test_heavy_tasks_give_the_same_episodes_even_after_a_crash(tmp_path):
    expected = run_rollouts(noisy_policy(), slider(Slider(tasks="abc")))
    (armed := tmp_path / "armed").touch()
    suite = Heavy("raise", victims=[("slow", 2)], armed=str(armed), once=True, tasks="abc")
    assert run_rollouts(noisy_policy(), slider(suite, workers=0)) == expected
    assert not armed.exists()
