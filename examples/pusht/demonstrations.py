"""The human PushT demonstrations of Diffusion Policy (Chi et al., arXiv 2303.04137), cut into examples."""

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

HISTORY, CHUNK = 2, 8
_KEYS = ("state", "action", "episode_ends")


class Demonstrations(Dataset):
    """One example for each step, in LeRobot's keys: the last two states, and the next eight actions.

    The file holds ``state`` (N, 5) and ``action`` (N, 2), in pixels and radians, and the exclusive ``episode_ends``.
    """

    def __init__(self, path):
        with np.load(path) as file:
            if not set(_KEYS) <= set(file):
                raise ValueError(f"Expected {path} to hold {', '.join(_KEYS)}, got {', '.join(file)}.")
            state, action, ends = (torch.from_numpy(file[key]) for key in _KEYS)
        steps = torch.arange(len(state))
        self.episodes = torch.searchsorted(ends, steps, right=True)
        first = torch.cat([ends.new_zeros(1), ends])[self.episodes, None]
        last = ends[self.episodes, None] - 1
        past, future = steps[:, None] + torch.arange(1 - HISTORY, 1), steps[:, None] + torch.arange(CHUNK)
        self.columns = {
            "observation.state": state[past.maximum(first)].float(),
            "action": action[future.minimum(last)].float(),
            "action_is_pad": future > last,
            "episode_index": self.episodes,
            "frame_index": steps - first[:, 0],
        }

    def __len__(self):
        return len(self.episodes)

    def __getitem__(self, index):
        return {key: column[index] for key, column in self.columns.items()}


class Batches:
    """Endless random batches of some examples. Indexing whole columns costs far less than collating rows."""

    def __init__(self, examples, size):
        self.columns, self.size = default_collate(list(examples)), size

    def __iter__(self):
        while True:
            rows = torch.randint(len(self.columns["action"]), (self.size,))
            yield {key: column[rows] for key, column in self.columns.items()}
