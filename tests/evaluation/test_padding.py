import random

import numpy as np
import pytest
import torch

from lightning_vla_eval import RolloutRunner, SamplerPolicy, run_rollouts
from lightning_vla_eval.evaluation.padding import Padding
from tests.toys import CHUNK, Chaotic, slider

QUIRKS = {
    "none": lambda place, size: 0,
    "small batches": lambda place, size: size < 4,
    "every size": lambda place, size: size,
    "alignment": lambda place, size: place % 4,
    "every place": lambda place, size: place * size,
}


@pytest.mark.parametrize("full", [2, 6, 16])
@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_row_gets_the_result_of_its_seat_in_any_company(quirk, full):
    def infer(rows):
        return np.array([[row, QUIRKS[quirk](place, len(rows))] for place, row in enumerate(rows)])

    rng, padding = random.Random(full), Padding(full)
    for _ in range(200):
        rows = rng.sample(range(100), rng.randint(1, full))
        assert padding(infer, rows, rows).tolist() == [[row, QUIRKS[quirk](row % full, full)] for row in rows]


def test_a_network_that_has_shown_no_quirk_is_called_once_on_the_next_power_of_two():
    sizes, padding = [], Padding(64)
    for first in range(0, 60, 3):
        sizes.clear()
        padding(lambda rows: sizes.append(len(rows)) or np.array(rows), range(3), range(first, first + 3))
    assert sizes == [4]


def test_a_real_network_plays_an_episode_the_same_alone_and_among_others():
    torch.manual_seed(0)
    policy = SamplerPolicy(Chaotic(13, 4), noise_shape=CHUNK)
    together = run_rollouts(policy, slider(episodes=7))
    alone = [run_rollouts(policy, slider(episodes=1, first_episode=number, conditions=[]))[0] for number in range(7)]
    assert alone == [episode for episode in together if episode.condition == "in_distribution"]
    assert [e.progress for e in alone] == [e.progress for e in together if e.condition == "same"]
    assert {episode.outcome for episode in together} == {"success", "timeout"}


def test_what_earlier_weights_hid_is_not_taken_on_trust():
    torch.manual_seed(0)
    blank, policy = (SamplerPolicy(Chaotic(13, 4), noise_shape=CHUNK) for _ in range(2))
    torch.nn.init.zeros_(blank.networks()[0].weight)
    with RolloutRunner(slider(episodes=7)) as runner:
        runner.run(blank)
        assert runner.run(policy).episodes == run_rollouts(policy, slider(episodes=7))
