import math
import random
from collections import namedtuple
from dataclasses import dataclass
from itertools import count

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from lightning_vla_eval import Evaluator, Example, FlowPolicy, SamplerPolicy
from lightning_vla_eval.evaluation.held_out import subset
from lightning_vla_eval.evaluation.held_out.examples import default_unpack
from tests.metrics.reference import two_mode_velocity, two_modes
from tests.toys import Demos, Stream, held_out, seeded

pytestmark = pytest.mark.filterwarnings("ignore:All 8 samples")


def score(policy, loader, max_examples=None, read=None, **options):
    return passed(policy, Evaluator(dataloader=loader, unpack=read, max_examples=max_examples, **options))


def passed(policy, evaluator):
    return {key.removeprefix("val/"): value for key, value in evaluator.evaluate(policy).scores.items()}


def numbered(size):
    return TensorDataset(torch.arange(size)[:, None].float(), torch.arange(size)[:, None, None].float())


def rows_seen(loader, max_examples=None, **options):
    seen = []
    policy = SamplerPolicy(lambda x: x[:, None], encode=lambda x: seen.extend(x[:, 0].tolist()) or x)
    score(policy, loader, max_examples, **options)
    return sorted(seen)


def test_the_backbone_runs_once_a_batch_for_all_samples_and_the_velocity_loss():
    module, rows = seeded(), []
    module.body.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    assert "velocity_loss" in score(module.configure_eval_policy(), held_out(10))
    assert rows == [4, 4, 2]


def test_the_toy_s_values_come_out_of_the_whole_pass():
    torch.manual_seed(0)
    data = DataLoader(TensorDataset(torch.zeros(6000), two_modes(6000, 1, 1)), 1000)
    scores = score(
        FlowPolicy(two_mode_velocity(0.5), noise_shape=(1, 1), convention="noise_at_zero", steps=50),
        data,
        action_scale=None,
    )
    expected = {"action_mse": 1.295, "energy_score": 0.7083, "velocity_loss": 2.43}
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("wrap", [lambda data: data, Stream])
@pytest.mark.parametrize("max_examples", [None, 9])
def test_batch_size_order_and_global_seed_change_no_score(wrap, max_examples):
    policy, data = seeded().configure_eval_policy(), Demos(23)
    expected = score(policy, DataLoader(wrap(data), 23), max_examples)
    for seed in range(4):
        torch.manual_seed(seed)
        order = random.Random(seed).sample(range(23), 23)
        loader = (
            DataLoader(Stream(data, order), 2 + seed)
            if wrap is Stream
            else DataLoader(data, 2 + seed, True, drop_last=True)
        )
        assert score(policy, loader, max_examples) == pytest.approx(expected, rel=1e-5)
    assert score(policy, DataLoader(wrap(data), 23), max_examples, seed=1) != pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("workers", [0, 1])
def test_own_noise_and_random_augmentation_repeat(workers):
    class Augmented(Demos):
        def __getitem__(self, index):
            return torch.rand(1) + random.random(), self.actions[index]

    policy = SamplerPolicy(lambda x: x[:, None] + torch.randn(len(x), 4, 1))
    data = Evaluator(dataloader=DataLoader(Augmented(), 4, num_workers=workers), max_examples=None)
    first = passed(policy, data)
    torch.manual_seed(5)
    assert passed(policy, data) == first


@pytest.mark.parametrize("wrap", [lambda data: data, Stream])
def test_the_cap_takes_examples_from_across_the_whole_set(wrap):
    seen = rows_seen(DataLoader(wrap(numbered(1000)), 32), 100)
    assert len(set(seen)) == len(seen) == 100
    assert {row // 200 for row in seen} == {0, 1, 2, 3, 4}


def test_only_the_chosen_examples_of_a_huge_set_are_loaded():
    loaded = []

    class Huge:
        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            loaded.append(index)
            return torch.zeros(1), torch.zeros(1, 1)

    rows_seen(DataLoader(Huge(), 8, shuffle=True), 20)
    assert len(loaded) == 20


def test_samplers_and_batch_samplers_of_the_user_s_own_are_honoured():
    assert rows_seen(DataLoader(numbered(20), 3, sampler=SubsetRandomSampler([17, 3, 5, 11]))) == [3, 5, 11, 17]
    assert rows_seen(DataLoader(numbered(20), batch_sampler=[[9, 1], [4], [2, 1]])) == [1, 2, 4, 9]


def test_repeats_in_a_stream_get_noise_of_their_own():
    batches = [(torch.zeros(500), torch.zeros(500, 1, 1))] * 4
    scores = score(SamplerPolicy(lambda x, noise: noise, noise_shape=(1, 1)), batches, 1500)
    assert scores["action_mse"] == pytest.approx(1.0, abs=0.05)


def test_an_opaque_observation_in_a_capped_stream_gives_the_plain_one_s_score():
    class Opaque:
        def __init__(self, values):
            self.values = values

    plain = list(DataLoader(numbered(40), 8))
    policy = SamplerPolicy(
        lambda x, noise: noise + getattr(x, "values" if isinstance(x, Opaque) else "data")[:, None] / 2,
        noise_shape=(1, 1),
    )
    assert score(policy, [(Opaque(x), y) for x, y in plain], 9) == pytest.approx(score(policy, plain, 9))


def test_an_endless_stream_is_cut_or_refused(monkeypatch):
    class Endless:
        def __iter__(self):
            return ((torch.full((2, 1), float(step)), torch.zeros(2, 1, 1)) for step in count())

    assert rows_seen(Endless(), max_batches=2) == [0, 0, 1, 1]
    monkeypatch.setattr(subset, "MAX_STREAM_EXAMPLES", 100)
    with pytest.raises(ValueError, match="limit_val_batches"):
        rows_seen(Endless())


def test_a_policy_that_changes_its_batch_does_not_change_the_data():
    batches = [({"x": torch.ones(2, 1)}, torch.ones(2, 1, 1))]
    score(SamplerPolicy(lambda x: x[:, None], encode=lambda batch: batch.pop("x").mul_(3)), batches)
    assert batches[0][0]["x"].tolist() == [[1], [1]]


def test_padding_has_no_effect_on_any_score():
    policy, batches = seeded().configure_eval_policy(), list(held_out())
    spoilt = Demos(10, seed=1)
    for index in range(10):
        spoilt.actions[index, index % 7 + 1 :] = math.nan
    assert any(batch["action_is_pad"].any() for batch in batches)
    assert score(policy, DataLoader(spoilt, 4)) == score(policy, held_out())


@dataclass
class Fields:
    observation: torch.Tensor
    actions: torch.Tensor


def test_the_default_unpack_reads_the_usual_batches_and_hides_the_target():
    state, actions, padding = torch.ones(2, 3), torch.ones(2, 4, 1), torch.eye(2, 4, dtype=torch.bool)
    for batch in (
        (state, actions),
        [state, actions],
        Fields(state, actions),
        namedtuple("Pair", "x y")(state, actions),
    ):
        example = default_unpack(batch)
        assert example.observation is state and example.actions is actions
    lerobot = {"observation.state": state, "action": actions, "action_is_pad": padding, "task": ["a", "b"]}
    example = default_unpack(lerobot | {"episode_index": [4, 5]})
    assert example.observation.keys() == {"observation.state", "task", "episode_index"}
    assert torch.equal(example.mask, ~padding) and (example.episode, example.task) == ([4, 5], ["a", "b"])
    assert "action" not in default_unpack((lerobot, actions)).observation


@pytest.mark.parametrize(
    ("loader", "read", "message"),
    [
        (
            [{"image": torch.ones(2, 1), "y": 1}],
            default_unpack,
            r"key 'action', got a dict with the keys \['image', 'y'\]",
        ),
        ([(torch.ones(2, 1), torch.ones(2, 4, 7))], default_unpack, r"shape \(4, 7\), but the policy gave \(1, 1\)"),
        (iter([]), default_unpack, "iterable again and again"),
        (DataLoader([]), default_unpack, "data is empty"),
        (
            [0],
            lambda _: Example(torch.ones(2, 1), torch.ones(2, 1, 1), torch.zeros(2, 1).bool()),
            "all of it is masked",
        ),
        ([0], lambda _: Example(torch.ones(2, 1), torch.ones(2, 1, 1), torch.ones(2, 1)), "mask must be boolean"),
    ],
)
def test_mistakes_are_named(loader, read, message):
    with pytest.raises((TypeError, ValueError), match=message):
        score(SamplerPolicy(lambda x: x[:, None]), loader, read=read)


class Waits(TorchFunctionMode):
    """Counts the calls for which a host would wait for a GPU."""

    NAMES = frozenset({"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "nonzero", "allclose"})
    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.count += function.__name__ in self.NAMES
        return function(*arguments, **(options or {}))


def test_the_host_waits_for_the_device_no_more_often_with_more_batches():
    class Labelled(Demos):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"episode_index": index // 5, "task": "ab"[index % 2]}

    def waits(batch_size):
        data = Evaluator(dataloader=DataLoader(Labelled(96), batch_size), max_examples=None)
        with Waits() as counter:
            passed(seeded().configure_eval_policy(), data)
        return counter.count

    assert 0 < waits(2) == waits(48)


def test_a_model_that_overwrites_its_last_result_and_its_noise_is_scored_right_at_every_pass():
    buffer = torch.zeros(32, 4, 1)
    reusing = SamplerPolicy(lambda _, noise: buffer.copy_(noise.mul_(2)), noise_shape=(4, 1))
    data = Evaluator(dataloader=held_out(12), max_examples=None)
    expected = score(SamplerPolicy(lambda _, noise: 2 * noise, noise_shape=(4, 1)), held_out(12))
    assert [passed(reusing, data) for _ in range(2)] == [expected] * 2


def test_batches_that_are_views_of_the_data_set_are_not_the_model_s_to_change():
    states = torch.ones(8, 1)
    views = DataLoader(range(8), 4, collate_fn=lambda rows: (states[rows[0] : rows[-1] + 1], torch.ones(4, 1, 1)))
    score(SamplerPolicy(lambda x: x[:, None], encode=lambda x: x.mul_(2)), views)
    assert states.eq(1).all()
