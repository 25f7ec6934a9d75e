"""One tester for all the metrics, as classes and as functions."""

import math
import pickle

import matplotlib
import pytest
import torch
from torchmetrics import MetricCollection

from lightning_vla_eval import ActionMSE, EnergyScore, ReverseKL, RobustActionError, SampleSpread, VelocityLoss
from lightning_vla_eval.metrics import functional
from tests.metrics.reference import by_definition

CASES = [
    (RobustActionError, "robust_action_error", {}),
    (EnergyScore, "energy_score", {}),
    (EnergyScore, "energy_score", {"distance": "euclidean"}),
    (SampleSpread, "sample_spread", {}),
    (ActionMSE, "action_mse", {}),
    (ReverseKL, "reverse_kl", {}),
    (ReverseKL, "reverse_kl", {"bandwidth": 0.4}),
    (VelocityLoss, "velocity_loss", {}),
]


class Case:
    def __init__(self, kind, name, options):
        self.kind, self.name, self.options = kind, name, options

    def arguments(self, samples, *rest):
        return (samples[:, 0] if self.kind is VelocityLoss else samples, *rest)

    def metric(self):
        return self.kind(**self.options)

    def function(self, *batch):
        return getattr(functional, self.name)(*self.arguments(*batch), **self.options).item()

    def expected(self, samples, *rest):
        if self.kind is VelocityLoss:
            return by_definition("action_mse", samples[:, :1], *rest)
        return by_definition(self.name, samples, *rest, **self.options)


@pytest.fixture(params=CASES, ids=lambda case: f"{case[1]}{case[2] or ''}")
def case(request):
    return Case(*request.param)


def random_batch(seed):
    """Any chunk shape, and a mask over any leading part of it."""
    torch.manual_seed(seed)
    batch, draws, *shape = torch.randint(2, 7, (2 + seed % 4,)).tolist()
    target = torch.randn(batch, *shape)
    mask = torch.rand(target.shape[: int(torch.randint(1, target.ndim + 1, ()))]) < 0.7
    mask[0], mask[-1] = True, False
    return torch.randn(batch, draws, *shape), target, mask


def test_any_shape_and_mask_gives_the_definition(case):
    for seed in range(20):
        samples, target, mask = random_batch(seed)
        assert case.function(samples, target) == pytest.approx(case.expected(samples, target), rel=1e-5)
        assert case.function(samples, target, mask) == pytest.approx(case.expected(samples, target, mask), rel=1e-5)


def test_any_split_and_order_of_the_batch_gives_the_same(case):
    for seed in range(10):
        batch, metric = random_batch(seed), case.metric()
        for rows in torch.randperm(len(batch[0])).tensor_split(1 + seed % 4):
            metric.update(*case.arguments(*(part[rows] for part in batch)))
        assert metric.compute().item() == pytest.approx(case.function(*batch), rel=1e-6)


def test_a_batch_of_several_blocks_gives_the_definition(case):
    torch.manual_seed(0)
    batch = torch.randn(150, 8, 50, 20), torch.randn(150, 50, 20), torch.rand(150, 50) < 0.8
    assert case.function(*batch) == pytest.approx(case.expected(*batch), rel=1e-5)


def test_masked_values_have_no_effect_even_as_nan(case):
    for seed in range(10):
        samples, target, mask = random_batch(seed)
        clean = case.function(samples, target, mask)
        target[~mask], samples.movedim(1, -1)[~mask] = math.nan, math.inf
        assert case.function(samples, target, mask) == clean


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_an_unmasked_nan_or_infinity_makes_it_nan(case, value, side):
    batch, metric = random_batch(2), case.metric()
    metric.update(*case.arguments(*batch))
    batch[side].view(-1)[0] = value
    metric.update(*case.arguments(*batch))
    assert math.isnan(case.function(*batch)) and metric.compute().isnan()


def test_it_is_nan_when_nothing_counts(case):
    samples, target, mask = random_batch(2)
    assert math.isnan(case.function(samples, target, torch.zeros_like(mask)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64])
def test_any_input_type_is_scored_in_full_precision_and_left_unchanged(case, dtype):
    samples, target, mask = random_batch(2)
    samples, target = (300 * samples).to(dtype), (300 * target).to(dtype)
    before = samples.clone()
    assert case.function(samples, target, mask) == pytest.approx(case.expected(samples, target, mask), rel=1e-6)
    assert torch.equal(samples, before)


def test_forward_gives_the_batch_and_accumulates_across_pickling_and_cloning(case):
    whole = random_batch(6)
    whole[2][1] = True
    first, second = zip(*(part.tensor_split([1]) for part in whole), strict=True)
    metric = case.metric()
    metric(*case.arguments(*first))
    for copy in (pickle.loads(pickle.dumps(metric)), metric.clone()):
        assert copy(*case.arguments(*second)).item() == pytest.approx(case.function(*second))
        assert copy.compute().item() == pytest.approx(case.function(*whole), rel=1e-5)


def test_a_reset_in_inference_mode_allows_updates_outside_it(case):
    batch, metric = random_batch(2), case.metric()
    with torch.inference_mode():
        metric.reset()
    metric.update(*case.arguments(*batch))
    assert metric.compute().item() == pytest.approx(case.function(*batch))


def test_casting_the_parent_module_does_not_reach_the_sum(case):
    batch, metric = random_batch(2), case.metric()
    metric.update(*case.arguments(*batch))
    torch.nn.ModuleList([metric]).to(torch.bfloat16)
    for _ in range(300):
        metric.update(*case.arguments(*batch))
    assert metric.compute().item() == pytest.approx(case.function(*batch), rel=1e-6)


def test_it_plots(case):
    matplotlib.use("agg")
    metric = case.metric()
    values = [metric(*case.arguments(*random_batch(seed))) for seed in range(3)]
    figure, axes = metric.plot(values)
    assert list(axes.lines[0].get_ydata()) == pytest.approx([value.item() for value in values])
    matplotlib.pyplot.close(figure)


@pytest.mark.parametrize(
    ("target", "mask", "message"),
    [
        (torch.zeros(3, 4, 3), None, r"\(3, 4, 3\).*got \(3, (5, )?4, 2\)"),
        (torch.zeros(3, 4, 2), torch.ones(3, 4), "mask must be boolean.*float32"),
        (torch.zeros(3, 4, 2), torch.ones(4, 2, dtype=torch.bool), r"leading part of it, got \(4, 2\)"),
        ([0.0], None, "target must be a torch.Tensor, got list"),
    ],
)
def test_bad_input_names_what_was_expected_and_what_came(case, target, mask, message):
    with pytest.raises((ValueError, TypeError), match=message):
        case.function(torch.zeros(3, 5, 4, 2), target, mask)


def test_a_collection_keeps_apart_metrics_that_agree_on_the_first_batch():
    cases = {str(index): Case(*case) for index, case in enumerate(CASES[:-1])}
    collection = MetricCollection({key: case.metric() for key, case in cases.items()})
    torch.manual_seed(0)
    samples, target = torch.randn(6, 3, 4), torch.randn(6, 4)
    samples[:3], target[:3] = 0, 0
    for rows in (slice(3), slice(3, 6)):
        collection.update(samples[rows], target[rows])
    for key, value in collection.compute().items():
        assert value.item() == pytest.approx(cases[key].expected(samples, target), rel=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EnergyScore(distance="l1"), "'l1'. Expected one of: rms, euclidean"),
        (lambda: ReverseKL(bandwidth=0), "bandwidth must be positive"),
        (lambda: functional.energy_score(torch.zeros(3, 1, 2), torch.zeros(3, 2)), "at least 2 samples"),
    ],
)
def test_bad_settings_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
