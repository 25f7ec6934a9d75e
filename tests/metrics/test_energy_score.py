import pytest
import scoringrules
import torch

from lightning_vla_eval import FlowPolicy
from lightning_vla_eval.metrics.functional import action_mse, energy_score, reverse_kl, sample_spread, velocity_loss
from tests.metrics.reference import by_definition, two_mode_velocity, two_modes

HARD_INPUTS = {
    "servo ticks": lambda *shape: 2048 + torch.randn(shape),
    "a far offset": lambda *shape: 100 + 0.01 * torch.randn(shape),
    "two tight modes": lambda *shape: two_modes(*shape[:-1], 1, width=0) + 1e-4 * torch.randn(shape),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.fixture
def _reduced_matmul_precision():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision(before)


@pytest.mark.usefixtures("_reduced_matmul_precision")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("draws", [2, 26, 33, 100, 256])
@pytest.mark.parametrize("kind", HARD_INPUTS)
def test_it_stays_exact_on_hard_inputs_under_autocast_and_tf32(kind, draws, device):
    torch.manual_seed(0)
    samples, target = HARD_INPUTS[kind](6, draws, 112), HARD_INPUTS[kind](6, 112)
    with torch.autocast(device, torch.bfloat16):
        score = energy_score(samples.to(device), target.to(device))
    assert score.item() == pytest.approx(by_definition("energy_score", samples, target), rel=1e-6)


@pytest.mark.skipif(not hasattr(scoringrules, "es_ensemble"), reason="needs a later scoringrules")
def test_it_agrees_with_scoringrules():
    torch.manual_seed(0)
    samples, target = torch.randn(20, 9, 14).double(), torch.randn(20, 14).double()
    theirs = scoringrules.es_ensemble(target.numpy(), samples.numpy(), estimator="fair", backend="numpy").mean()
    assert energy_score(samples, target, distance="euclidean").item() == pytest.approx(theirs, rel=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_it_follows_scale_and_ignores_shifts_and_the_order_of_samples(seed):
    torch.manual_seed(seed)
    samples, target, shift = torch.randn(5, 7, 3).double(), torch.randn(5, 3).double(), 1e3 * torch.randn(3)
    scale = 10.0 ** (3 * seed - 6)
    changed = energy_score(scale * (samples[:, torch.randperm(7)] + shift), scale * (target + shift))
    assert changed.item() == pytest.approx(scale * energy_score(samples, target).item(), rel=1e-9)


@pytest.mark.parametrize(
    ("collapse", "mse", "energy", "velocity"),
    [
        (0.0, 2.045, 0.5423, 1.24),
        (0.25, 1.6075, 0.5951, 1.54),
        (0.5, 1.295, 0.7083, 2.43),
        (0.75, 1.1075, 0.8324, 3.86),
        (1.0, 1.045, 0.9154, 5.47),
    ],
)
def test_the_two_mode_toy_gives_its_known_values(collapse, mse, energy, velocity):
    torch.manual_seed(0)
    count = 200_000
    samples, target = two_modes(count, 4, 1, centre=1 - collapse), two_modes(count, 1)
    policy = FlowPolicy(two_mode_velocity(1 - collapse), noise_shape=(1,), convention="noise_at_zero")
    terms = policy.velocities(None, target, torch.randn(count, 1), torch.rand(count))
    assert action_mse(samples, target).item() == pytest.approx(mse, rel=0.01)
    assert energy_score(samples, target).item() == pytest.approx(energy, rel=0.01)
    assert velocity_loss(*terms).item() == pytest.approx(velocity, rel=0.02)


@pytest.mark.parametrize("draws", [2, 8])
def test_it_is_lowest_at_the_true_distribution_with_few_samples_too(draws):
    def score(centre=1.0, width=0.15, shift=0.0):
        torch.manual_seed(0)
        target = two_modes(50_000, 1)
        return energy_score(two_modes(50_000, draws, 1, centre=centre, width=width) + shift, target)

    rivals = [score(centre=0.85), score(centre=1.15), score(width=0.01), score(width=0.4), score(shift=0.15)]
    assert score() < min(rivals)


def test_the_reverse_kl_prefers_collapse_at_a_small_bandwidth():
    torch.manual_seed(0)
    target = two_modes(2000, 1)
    true, collapsed = (two_modes(2000, 16, 1, centre=centre) for centre in (1.0, 0.0))
    assert reverse_kl(collapsed, target, bandwidth=0.1) < reverse_kl(true, target, bandwidth=0.1)


@pytest.mark.parametrize("draws", [7, 70])
def test_equal_samples_have_no_spread_at_all(draws):
    torch.manual_seed(0)
    assert sample_spread(torch.randn(5, 1, 351).expand(5, draws, 351), 100 + torch.randn(5, 351)) == 0


@pytest.mark.parametrize("draws", [4, 35])
def test_its_gradient_is_right(draws):
    torch.manual_seed(0)
    samples, target = torch.randn(3, draws, 2, dtype=torch.float64, requires_grad=True), torch.randn(3, 2).double()
    assert torch.autograd.gradcheck(lambda x: energy_score(x, target), samples)
