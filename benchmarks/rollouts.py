"""Tabletop rollouts of a trained MiniVLA, beside three ways to write them by hand and beside the floor.

Every case plays the same scenes with the same noise, on the same simulator and camera, with its workers warm.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial

import gymnasium
import mujoco
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from loky import cpu_count
from timing import fastest

from lightning_vla_eval import RolloutRunner, Rollouts, SamplerPolicy, run_rollouts
from lightning_vla_eval.minivla import MiniVLA
from lightning_vla_eval.policy.checkpoints import load_checkpoint
from lightning_vla_eval.suites import Tabletop
from lightning_vla_eval.suites.tabletop.environment import PHYSICS_STEPS

SUITE, CHUNK, EXECUTE, IMAGE = Tabletop(), (8, 2), 4, "observation.images.top"
CONDITIONS = {condition.name: condition for condition in SUITE.conditions}


@cache
def load_policy(path):
    module = MiniVLA()
    module.load_state_dict(load_checkpoint(path)["state_dict"])
    return module.eval().configure_eval_policy()


@torch.no_grad()
def infer(policy, images, states, tasks, generators):
    observation = {
        IMAGE: torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255,
        "observation.state": torch.from_numpy(states),
        "task": tasks,
    }
    noise = np.stack([generator.standard_normal((1, *CHUNK), dtype=np.float32) for generator in generators])
    return policy.sample_chunks(policy.encode(observation), 1, torch.from_numpy(noise))[:, 0, :EXECUTE].numpy()


class GymTabletop(gymnasium.Env):
    """As a Gymnasium env is written: an observation at every step. An ended episode stands still."""

    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    observation_space = gymnasium.spaces.Dict(
        {IMAGE: gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8), "observation.state": action_space}
    )

    def __init__(self):
        self.env, self.job = SUITE.make_env(), None

    def reset(self, *, seed=None, options=None):
        self.start, self.steps, self.outcome = self.env.reset(self.job.scene, CONDITIONS[self.job.condition]), 0, None
        self.observation = self.env.observe()
        return self.observation, {"task": self.start.instruction}

    def step(self, action):
        if self.outcome is None:
            self.steps += 1
            self.outcome = self.env.step(action) or ("timeout" if self.steps == self.start.max_steps else None)
            self.observation = self.env.observe()
        return self.observation, float(self.outcome == "success"), False, False, {"done": self.outcome is not None}


def with_vector_envs(envs, policy, jobs):
    """In waves of one episode for each env, as LeRobot's script plays."""
    successes = 0
    for first in range(0, len(jobs), envs.num_envs):
        wave = jobs[first : first + envs.num_envs]
        padded = wave + wave[-1:] * (envs.num_envs - len(wave))
        envs.set_attr("job", padded)
        (observation, info), generators = envs.reset(), [job.scene.rng("policy noise") for job in padded]
        tasks, done = list(info["task"]), False
        while not done:
            for actions in infer(
                policy, observation[IMAGE], observation["observation.state"], tasks, generators
            ).swapaxes(0, 1):
                observation, rewards, _, _, info = envs.step(actions)
            done = info["done"].all()
        successes += int(rewards[: len(wave)].sum())
    return successes


def one_episode(path, job):
    torch.set_num_threads(1)
    env, generator = GymTabletop(), job.scene.rng("policy noise")
    env.job = job
    observation, info = env.reset()
    while env.outcome is None:
        image, state = observation[IMAGE][None], observation["observation.state"][None]
        for action in infer(load_policy(path), image, state, [info["task"]], [generator])[0]:
            observation, *_ = env.step(action)
    return env.outcome == "success"


def floor_seconds(policy, jobs):
    """CPU seconds of bare mj_step, the frames needed, and the policy at its best batch size, on one thread."""
    env, spent, seen = SUITE.make_env(), 0.0, []
    threads, bare_step = torch.get_num_threads(), mujoco.mj_step
    torch.set_num_threads(1)

    def timed(function, *arguments):
        nonlocal spent
        start = time.perf_counter()
        result = function(*arguments)
        spent += time.perf_counter() - start
        return result

    mujoco.mj_step = lambda model, data, _: timed(bare_step, model, data, PHYSICS_STEPS)
    for job in jobs:
        start, generator = env.reset(job.scene, CONDITIONS[job.condition]), job.scene.rng("policy noise")
        for step in range(start.max_steps):
            if step % EXECUTE == 0:
                image, state = timed(env.observe).values()
                seen.append((image, state, start.instruction))
                actions = infer(policy, image[None], state[None], [start.instruction], [generator])[0]
            if env.step(actions[step % EXECUTE]):
                break
    mujoco.mj_step = bare_step
    cases = {}
    for size in (32, 64, 128, 256):
        images, states, tasks = zip(*(seen * size)[:size], strict=True)
        cases[size] = partial(infer, policy, np.stack(images), np.stack(states), list(tasks), [generator] * size)
    per_chunk = min(seconds / size for size, seconds in fastest(cases).items())
    torch.set_num_threads(threads)
    return spent + per_chunk * len(seen)


def first_call_seconds(runner):
    """From asking for an evaluation to the policy's first call."""
    calls = []
    noting = SamplerPolicy(
        lambda observation: (
            calls.append(time.perf_counter()) or torch.full((len(observation["task"]), *CHUNK), torch.nan)
        )
    )
    start = time.perf_counter()
    runner.run(noting)
    return calls[0] - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="of MiniVLA(), as the demo saves it")
    parser.add_argument("--episodes", type=int, default=30, help="for each of the 11 conditions")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    policy, rollouts = load_policy(options.checkpoint), Rollouts(SUITE, episodes=options.episodes, split="test")
    jobs, cores, successes = rollouts.jobs(), cpu_count(), {}
    with ExitStack() as stack:
        runner = stack.enter_context(RolloutRunner(rollouts))
        pool = stack.enter_context(ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")))
        plays = {"ours": lambda part: sum(e.outcome == "success" for e in runner.run(policy, jobs=part).episodes)}
        for kind, count in ((SyncVectorEnv, 32), (SyncVectorEnv, 110), (AsyncVectorEnv, 16)):
            envs = kind([GymTabletop] * count)
            plays[f"{kind.__name__} x {count}"] = partial(with_vector_envs, stack.enter_context(closing(envs)), policy)
        plays["process pool"] = lambda part: sum(pool.map(partial(one_episode, options.checkpoint), part))
        for play in plays.values():
            play(jobs[:32])
        cases = {name: lambda name=name: successes.update({name: plays[name](jobs)}) for name in plays}
        floors = []
        seconds = fastest(cases | {"floor": lambda: floors.append(floor_seconds(policy, jobs))}, options.rounds)
        warm_start = first_call_seconds(runner)
    for name in plays:
        print(f"{name:24} {seconds[name]:6.2f} s  {seconds[name] / seconds['ours']:5.2f}x  {successes[name]} successes")
    print(f"{'floor':24} {min(floors) / cores:6.2f} s  ours / floor {seconds['ours'] * cores / min(floors):.2f}")
    print(f"start of a later evaluation: {warm_start:.3f} s")
    start = time.perf_counter()
    count = len(run_rollouts(policy, replace(rollouts, episodes=300), progress=False))
    print(f"{count:,} episodes on {cores} cores, from a cold start: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
