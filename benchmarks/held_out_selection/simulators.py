"""The Gymnasium envs. Each that has no human demonstrations has ``make_expert(rng)``."""

import gymnasium
import numpy as np


def pusht() -> gymnasium.Env:
    from gym_pusht.envs import PushTEnv

    class QuickPushT(PushTEnv):
        def _get_coverage(self):
            # It takes a third of a step's time, and a block 30 pixels from the goal cannot cover 85% of it.
            return super()._get_coverage() if abs(self.block.position - (256, 256)) < 30 else 0.0

    return gymnasium.wrappers.TimeLimit(QuickPushT(), 300)


def meta_world(task: str) -> gymnasium.Env:
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE
    from metaworld.policies import ENV_POLICY_MAP

    env = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{task}-v3-goal-observable"](seed=0)
    env._freeze_rand_vec = False  # a new scene at each reset, where MT1 holds only 50
    env.make_expert = lambda rng: ENV_POLICY_MAP[f"{task}-v3"]().get_action
    return env


class Obstacle(gymnasium.Env):
    """A point must pass a wall, on its left or on its right. The mean of the two ways runs into it."""

    action_space = gymnasium.spaces.Box(-1, 1, (2,))
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    goal = np.array([0, 0.6])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform((-0.03, -0.25), (0.03, -0.2)), 0
        return self.place, {}

    def step(self, action):
        self.place, self.steps = self.place + 0.1 * action.clip(-1, 1), self.steps + 1
        success, crashed = np.linalg.norm(self.place - self.goal) < 0.1, (abs(self.place) < (0.12, 0.05)).all()
        return self.place, 0.0, bool(success or crashed or self.steps == 40), False, {"success": success}

    def make_expert(self, rng):
        side = rng.choice([-1, 1])

        def act(place):
            corner = (0.4 * side, 0.1) if abs(place[0]) < 0.2 else (0.3 * side, 0.3)
            way = (self.goal if place[1] > 0.12 else corner) - place
            return way / np.linalg.norm(way)

        return act
