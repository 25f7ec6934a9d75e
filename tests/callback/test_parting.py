"""A run that monitors the energy score is told, once, where the robust action error disagrees."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_vla_eval import SamplerPolicy, VLAEvalCallback
from tests.toys import CHUNK, Counter, loader, make_trainer


class Narrowing(Counter):
    """The demonstrations are standard normal, and its spread falls from theirs."""

    def configure_eval_policy(self):
        spread = 0.7 ** (self.count - 1)
        return SamplerPolicy(lambda _, noise: spread * noise[:, :1].expand(-1, *CHUNK), noise_shape=CHUNK)


def told(monitor, steps, resume=None):
    torch.manual_seed(0)
    held_out = [(torch.zeros(500), torch.randn(500, 1, 1).expand(-1, *CHUNK))]
    callbacks = VLAEvalCallback(dataloader=held_out), ModelCheckpoint(monitor=monitor)
    trainer = make_trainer(*callbacks, max_steps=steps, val_check_interval=1, check_val_every_n_epoch=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(Narrowing(), loader(48), ckpt_path=resume)
    trainer.save_checkpoint("end.ckpt")
    return [str(each.message) for each in caught if "keeps its checkpoint by" in str(each.message)]


@pytest.mark.filterwarnings("ignore")
def test_it_is_said_once_even_across_a_resume_and_only_to_a_run_that_it_misleads():
    (message,) = told("val/energy_score", 4)
    assert "since step 1" in message and "monitor val/robust_action_error" in message
    assert told("val/energy_score", 12, resume="end.ckpt") == []
    assert told("val/robust_action_error", 4) == []
