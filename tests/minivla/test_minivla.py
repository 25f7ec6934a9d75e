import pytest
import torch

from lightning_vla_eval import Rollouts, VLAEvalCallback
from lightning_vla_eval.minivla import MiniVLA, TabletopData
from lightning_vla_eval.minivla.encoders import cell_centres, halved
from lightning_vla_eval.suites import Tabletop
from tests.toys import History, make_trainer

IMAGE, TRUE_STATE = "observation.images.top", "observation.environment_state"


@pytest.fixture(scope="module")
def data():
    return TabletopData(demonstrations=6, held_out=2, batch_size=16, true_state=True)


@pytest.mark.filterwarnings("ignore:Rollout observations differ")  # two held-out episodes are too few to compare
@pytest.mark.parametrize("encoder", ["keypoint", "patch", "oracle"])
def test_each_encoder_learns_and_plays(data, encoder):
    torch.manual_seed(0)
    rollouts, history = (
        Rollouts(Tabletop(true_state=True), episodes=1, conditions=[], workers=0, every_n_validations=10),
        History(),
    )
    options = {"max_steps": 40, "val_check_interval": 4, "check_val_every_n_epoch": None}
    callback = VLAEvalCallback(num_samples=2, rollouts=rollouts)
    make_trainer(callback, history, **options).fit(MiniVLA(encoder=encoder, learning_rate=0.01), data)

    assert history.metrics[40]["val/velocity_loss"] < 0.9 * history.metrics[4]["val/velocity_loss"]
    assert history.metrics[40]["rollout/errors"] == 0


@pytest.mark.parametrize(
    ("options", "read"), [({}, IMAGE), ({"encoder": "patch"}, IMAGE), ({"encoder": "oracle"}, TRUE_STATE)]
)
def test_only_the_oracle_reads_the_true_state(data, options, read):
    module, batch = MiniVLA(**options).eval(), next(iter(data.val_dataloader()))
    for key in (IMAGE, TRUE_STATE):
        changed = batch | {key: torch.rand_like(batch[key])}
        assert torch.equal(module.encode(changed), module.encode(batch)) == (key != read)


def test_the_oracle_is_not_told_the_goal(data):
    module, batch = MiniVLA(encoder="oracle"), next(iter(data.val_dataloader()))
    without_goal = batch | {TRUE_STATE: batch[TRUE_STATE] * (torch.arange(13) >= 7)}
    assert torch.equal(module.encode(without_goal), module.encode(batch))


def test_a_cell_centre_is_where_the_pusher_is_seen(data):
    batch = next(iter(data.val_dataloader()))
    darkest = batch[IMAGE].amax(dim=1).flatten(1).argmin(dim=1)
    torch.testing.assert_close(0.36 * cell_centres(64)[darkest], batch["observation.state"], rtol=0, atol=0.02)
    torch.testing.assert_close(halved(batch[IMAGE]), 4 * torch.nn.functional.avg_pool2d(batch[IMAGE], 2) - 3)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="keypoint, patch, oracle"):
        MiniVLA(encoder="vit")
    with pytest.raises(ValueError, match="true_state=True"):
        MiniVLA(encoder="oracle").encode({"task": ["push"], "observation.state": torch.zeros(1, 2)})
