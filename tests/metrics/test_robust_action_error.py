import pytest
import torch

from lightning_vla_eval.metrics import functional
from tests.metrics.reference import two_modes


def robust_action_error(*batch):
    return functional.robust_action_error(*batch).item()


def test_it_is_lowest_on_the_modes_where_the_mse_is_lowest_at_their_mean():
    torch.manual_seed(0)
    target = two_modes(4000, 1)
    policies = [two_modes(4000, 8, 1, centre=centre) for centre in (1, 0.5, 0)]
    perfect, halfway, collapsed = (robust_action_error(samples, target) for samples in policies)
    assert perfect < halfway < collapsed and functional.action_mse(policies[2], target) < functional.action_mse(
        policies[0], target
    )
    assert robust_action_error(policies[0].abs(), target) == pytest.approx(perfect, rel=0.03)  # always one mode


def test_averaging_at_a_few_forks_is_not_made_up_for_by_less_noise_everywhere_else():
    torch.manual_seed(0)
    path, is_fork = torch.linspace(0, 2, 8)[:, None], torch.arange(1000) < 100

    def chunks(draws, side=1.0, noise=0.3):
        sides = torch.where(is_fork[:, None], side * torch.randn(1000, draws).sign(), 1)
        return sides[..., None, None] * path + noise * torch.randn(1000, draws, 1, 1)

    target = chunks(1)[:, 0]
    assert robust_action_error(chunks(8), target) < robust_action_error(chunks(8, side=0, noise=0), target)


def test_moving_more_than_the_demonstrations_earns_nothing():
    torch.manual_seed(0)
    target = torch.randn(200, 8, 2).cumsum(dim=1)
    samples = target[:, None] + 0.3 * torch.randn(200, 8, 8, 2)
    errors = [robust_action_error(gain * samples, target) for gain in (0.8, 1, 1.2)]
    assert errors[0] > errors[1] < errors[2]


def test_jitter_on_the_spot_does_not_pass_for_motion():
    torch.manual_seed(0)
    target = torch.randn(200, 1, 6) * torch.linspace(0, 1, 16)[:, None]
    jitters = [robust_action_error(size * torch.randn(200, 8, 16, 6), target) for size in (0.2, 0.4, 0.8, 1.6)]
    assert robust_action_error(0.5 * target[:, None], target) < min(jitters)


def test_exact_hits_on_idle_frames_do_not_decide_it():
    torch.manual_seed(0)
    target = torch.randn(100, 1, 3)
    target[:30] = 0
    noise = torch.randn(100, 8, 1, 3)
    exact_when_idle = target[:, None] + 0.5 * noise * (torch.arange(100) >= 30).view(-1, 1, 1, 1)
    assert robust_action_error(target[:, None] + 0.2 * noise, target) < robust_action_error(exact_when_idle, target)
    nearly = robust_action_error(exact_when_idle + 1e-4, target)
    assert robust_action_error(exact_when_idle, target) == pytest.approx(nearly, rel=0.02)


@pytest.mark.parametrize(("unit", "offset"), [(1e-4, 0), (500, 0), (1, 2048)])
def test_it_follows_the_actions_unit_and_ignores_an_offset(unit, offset):
    torch.manual_seed(0)
    samples, target = 0.5 * torch.randn(20, 4, 6, 3), torch.randn(20, 6, 3)
    moved = robust_action_error(unit * samples + offset, unit * target + offset)
    assert moved == pytest.approx(unit * robust_action_error(samples, target), rel=1e-4)


def test_its_gradient_is_finite_at_an_exact_hit_and_on_a_still_chunk():
    samples = torch.zeros(2, 2, 3, 1, requires_grad=True)
    functional.robust_action_error(samples, torch.tensor([[0.0, 0, 0], [0, 1, 2]])[..., None]).backward()
    assert samples.grad.isfinite().all() and samples.grad[1].any()
