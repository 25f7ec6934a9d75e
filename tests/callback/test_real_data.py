"""What real demonstrations need: episodes, units, tasks and error bars."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, random_split

from lightning_vla_eval import Evaluator, SamplerPolicy, VLAEvalCallback, split_by_episode
from lightning_vla_eval.evaluation.result import named_loaders
from lightning_vla_eval.metrics.functional import energy_score
from tests.toys import Counter, Flow, FlowWithLoop, Stream, held_out, loader, make_trainer, seeded

pytestmark = pytest.mark.filterwarnings("ignore:All 8 samples")
TASKS = ("pick up the bowl", "open <the> drawer?")


def frames(episodes=10, length=6, seed=0, units=(1.0, 1.0, 1.0)):
    """An episode's frames share most of their action, as neighbouring frames do."""
    generator = torch.Generator().manual_seed(seed)
    return [
        {
            "observation.state": torch.zeros(1),
            "action": (style + 0.1 * torch.randn(4, 3, generator=generator)) * torch.tensor(units),
            "action_is_pad": torch.arange(4) + step >= length,
            "episode_index": episode,
            "task": TASKS[episode % 2],
        }
        for episode, style in enumerate(torch.randn(episodes, 3, generator=generator))
        for step in range(length)
    ]


def idle(_):
    return SamplerPolicy(lambda observation: torch.zeros(len(observation["task"]), 4, 3))


def validated(data, **options):
    callback = VLAEvalCallback(idle, **{"action_scale": None} | options)
    return make_trainer(callback).validate(Counter(), DataLoader(data, 7), verbose=False)[0]


def expected(data, part=(...,), scale=1.0):
    target = torch.stack([frame["action"] for frame in data]) / scale
    mask = ~torch.stack([frame["action_is_pad"] for frame in data])[..., None].expand_as(target)
    return energy_score(torch.zeros(len(data), 2, 4, 3)[part], target[part], mask[part]).item()


@pytest.mark.parametrize("wrap", [list, Stream])
def test_scores_by_task_by_group_and_over_the_executed_steps(wrap):
    data = frames()
    metrics = validated(wrap(data), action_groups={"arm": [0, 1], "gripper": [2]}, executed=2)
    wanted = {
        "val/energy_score": expected(data),
        "val/energy_score_executed": expected(data, (..., slice(2), slice(None))),
        "val_by_group/energy_score/arm": expected(data, (..., [0, 1])),
        "val_by_group/energy_score/gripper": expected(data, (..., [2])),
        "val_by_task/energy_score/pick_up_the_bowl": expected([frame for frame in data if frame["task"] == TASKS[0]]),
        "val_by_task/energy_score/open_the_drawer": expected([frame for frame in data if frame["task"] == TASKS[1]]),
    }
    assert {key: metrics[key] for key in wanted} == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("wrap", [list, Stream])
def test_a_scale_takes_the_units_out_of_the_scores(wrap):
    units = (1000.0, 1.0, 0.001)
    assert validated(wrap(frames(units=units)), action_scale=units)["val/energy_score"] == pytest.approx(
        expected(frames())
    )
    counted = torch.cat([frame["action"][~frame["action_is_pad"]] for frame in frames()])
    by_data = validated(wrap(frames(units=units)), action_scale="std")["val/energy_score"]
    assert by_data == pytest.approx(expected(frames(), scale=counted.std(dim=0, correction=0)), rel=1e-5)


def test_the_standard_error_is_that_of_the_episodes_means_and_not_of_the_frames():
    data = frames(episodes=30)
    by_episode = [expected(data[first : first + 6]) for first in range(0, len(data), 6)]
    error = validated(data)["val/energy_score_se"]
    assert error == pytest.approx(np.std(by_episode, ddof=1) / np.sqrt(30), rel=1e-4)
    assert error > 2 * np.std([expected([frame]) for frame in data]) / np.sqrt(len(data))
    assert "val/energy_score_se" not in validated(frames(episodes=1))


def test_a_task_s_score_can_be_monitored_and_a_missing_task_is_refused():
    def fit(task):
        best = ModelCheckpoint(monitor=f"val_by_task/energy_score/{task}")
        make_trainer(VLAEvalCallback(idle), best).fit(Counter(), DataLoader(range(2)), DataLoader(frames(), 7))
        return best.best_model_score

    assert fit("open_the_drawer") > 0
    with pytest.raises(ValueError, match="Did you mean 'val_by_task/energy_score/open_the_drawer'"):
        fit("open_drawer")


@pytest.mark.parametrize("by_episode", [False, True])
def test_held_out_episodes_that_turn_up_in_training_are_reported_once(by_episode, recwarn):
    data = frames()
    parts = split_by_episode(data) if by_episode else random_split(data, [50, 10], torch.Generator().manual_seed(0))
    make_trainer(VLAEvalCallback(idle)).fit(Counter(), *(DataLoader(part, 10) for part in parts))
    assert sum("also turn up in training" in str(warning.message) for warning in recwarn) == (not by_episode)


def test_a_second_dataset_that_numbers_its_episodes_from_0_is_not_reported(recwarn):
    make_trainer(VLAEvalCallback(idle)).fit(Counter(), *(DataLoader(frames(seed=seed), 10) for seed in (0, 1)))
    assert not [warning for warning in recwarn if "held-out" in str(warning.message)]


@pytest.mark.parametrize("kind", [Flow, FlowWithLoop])
@pytest.mark.parametrize("wrap", [dict, lambda loaders: CombinedLoader(loaders, "sequential")])
def test_the_loaders_names_end_their_keys(kind, wrap):
    loaders = {"real robot": held_out(5), "real/robot": held_out(6), "sim": held_out(7)}
    trainer = make_trainer(VLAEvalCallback(), ModelCheckpoint(monitor="val/energy_score/sim"), max_epochs=1)
    trainer.fit(module := seeded(kind), loader(), wrap(loaders))
    for name, data in zip(("real_robot", "real_robot_1", "sim"), loaders.values(), strict=True):
        alone = Evaluator(dataloader=data).evaluate(module.configure_eval_policy()).scores["val/energy_score"]
        assert trainer.callback_metrics[f"val/energy_score/{name}"].item() == pytest.approx(alone)


def test_loaders_without_names_are_numbered_and_a_single_one_has_no_ending():
    one = held_out()
    assert (
        list(named_loaders(CombinedLoader([one, one]))) == list(named_loaders([one, one])) == ["loader_0", "loader_1"]
    )
    assert list(named_loaders({"a": [one, one], "b": {"c": list(one)}, "?": one})) == ["a", "a_1", "b_c", "_3"]
    assert named_loaders({"only": one}) == {"": one}


@pytest.mark.parametrize("seed", range(5))
def test_a_split_keeps_every_frame_and_parts_no_episode(seed):
    rng = random.Random(seed)
    episodes, share = [rng.randrange(2 + 10 * seed) for _ in range(300)], rng.uniform(0.01, 0.99)
    training, held_out = split_by_episode(episodes, torch.tensor(episodes), share, seed)
    assert sorted([*training.indices, *held_out.indices]) == list(range(300)) and not set(training) & set(held_out)
    assert len(training) and len(held_out) and abs(len(set(held_out)) - share * len(set(episodes))) <= 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: validated(frames(), action_scale=[1, 2]), "3 dimensions, but action_scale has 2"),
        (lambda: validated(frames(), action_scale=[1, 0, 1]), "positive and finite"),
        (lambda: validated(frames(), action_scale="max"), "'std' or one number"),
        (lambda: validated(frames(), action_groups={"gripper": [3]}), "0 to 2, but the group 'gripper' names 3"),
        (lambda: split_by_episode([1, 2]), "no 'episode_index'"),
        (lambda: split_by_episode([1, 2], [0, 0]), "at least 2 episodes"),
        (lambda: split_by_episode([1, 2], [0]), "each of the 2 items, got 1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
