"""Where the error lies: each test plants an error in one place, and must find it there."""

import random
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import ConcatDataset, DataLoader, Subset

from lightning_vla_eval import Evaluator, RunWriter, SamplerPolicy, VLAEvalCallback
from lightning_vla_eval.records import read_scores
from lightning_vla_eval.report.page import as_html
from tests.analysis.records import build_report
from tests.toys import CHUNK, Episodes, Stream, loader, make_trainer, seeded

pytestmark = pytest.mark.filterwarnings("ignore:All 8 samples")
STEPS = torch.arange(CHUNK[0])[:, None]


def demonstrator(error=lambda state: 0, seen=None):
    def sample(observation):
        state = observation["observation.state"][:, :, None, None]
        (seen if seen is not None else []).extend(state[::8, :2, 0, 0].long().tolist())
        return (state[:, 1] + STEPS).sin() + error(state)

    return SamplerPolicy(sample)


def evaluate(policy, data=None, **options):
    batches = data if isinstance(data, list) else DataLoader(data or Episodes(), 16)
    with Evaluator(dataloader=batches, **{"action_scale": None} | options) as evaluator:
        return evaluator.evaluate(policy)


def test_dimensions_and_steps_are_in_the_scale_and_leave_out_what_is_masked():
    error = torch.tensor([1.0, 2, 3])[:, None] * torch.tensor([1.0, -10])
    target, is_pad = torch.zeros(6, 3, 2), torch.zeros(6, 3, dtype=torch.bool)
    target[:3, 2], is_pad[:3, 2] = torch.nan, True
    batch = {"x": torch.zeros(6), "action": target, "action_is_pad": is_pad}
    result = evaluate(SamplerPolicy(lambda x: error.expand(len(x["x"]), 3, 2)), [batch], action_scale=[1, 2])
    assert result.details[""].by_step == pytest.approx([3, 6, 9])
    assert result.details[""].by_dimension == pytest.approx([1.8, 9])
    assert result.metrics["val_by_dimension/action_error/1"] == pytest.approx(9)
    assert result.details[""].by_phase == result.details[""].traces == []


@pytest.mark.parametrize(("max_examples", "tolerance"), [(None, 1e-6), (300, 0.2)])
def test_a_phase_is_a_share_of_each_episodes_own_length(max_examples, tolerance):
    late = demonstrator(lambda state: (state[:, 2] > 0.599) & (state[:, 2] < 0.799))
    result = evaluate(late, Episodes((50, 200, 100, 300, 150)), max_examples=max_examples)
    assert result.details[""].by_phase == pytest.approx([0, 0, 0, 1, 0], abs=tolerance)


@pytest.mark.parametrize("seed", range(6))
def test_whole_episodes_are_traced_from_any_subset_and_no_training_frame_is_read(seed):
    rng, seen = random.Random(seed), []
    data = Episodes([rng.randint(30, 60) for _ in range(40)])
    held_out = sorted(rng.sample(range(40), 25))
    subset = Subset(data, [index for index, state in enumerate(data.states) if state[0] in held_out])
    detail = evaluate(demonstrator(seen=seen), subset, max_examples=400, seed=seed).details[""]

    assert {episode for episode, _ in seen} <= {*held_out} and len(seen) <= 400 * 1.2
    assert detail.first_frames == 25 and [trace.episode for trace in detail.traces] == [*map(str, held_out[:2])]
    for trace in detail.traces:
        assert trace.frames.tolist() == [*range(0, int((data.states[:, 0] == int(trace.episode)).sum()), CHUNK[0])]
        assert np.allclose(trace.samples[:, 0], np.sin(trace.frames[:, None, None] + STEPS.numpy()), atol=1e-6)


def test_the_frames_that_are_only_drawn_count_in_no_score():
    class Unlabelled(Episodes):
        def __getitem__(self, index):
            return {key: value for key, value in super().__getitem__(index).items() if key != "frame_index"}

    policy = demonstrator(lambda state: 100.0 * (state[:, 1] == 0) + state[:, 2])
    with_frames, without = (evaluate(policy, kind(), max_examples=30) for kind in (Episodes, Unlabelled))
    assert with_frames.scores == without.scores and with_frames.details[""].traces


def test_a_shuffled_stream_gives_the_details_of_the_loader():
    policy, data = demonstrator(lambda state: state[:, 2]), Episodes()
    ordered = evaluate(policy, data).details[""]
    shuffled = evaluate(policy, Stream(data, random.Random(0).sample(range(len(data)), len(data)))).details[""]
    assert (shuffled.examples, shuffled.first_frames) == (ordered.examples, 6)
    assert shuffled.by_phase == pytest.approx(ordered.by_phase)
    assert np.array_equal(shuffled.traces[1].samples, ordered.traces[1].samples)


@pytest.mark.parametrize("convention", ["positions", "velocities"])
@pytest.mark.parametrize(("behaviour", "rate"), [("copies", 1), ("goes the other way", 1), ("freezes", 0)])
def test_a_policy_that_stays_at_rest_is_found_in_either_convention(convention, behaviour, rate):
    torch.manual_seed(0)
    motion = torch.randn(12, 1, 3) * torch.linspace(0.3 * (convention == "velocities"), 2, 10)[:, None]
    motion[8:] = 0  # these demonstrators wait
    rest = 2048 + torch.randn(12, 1, 3) if convention == "positions" else torch.zeros(12, 1, 3)
    motion[..., 2], rest[..., 2] = 0, -1  # an open gripper
    gain = {"copies": 0.9, "goes the other way": -1, "freezes": 0.05}[behaviour]
    labels = {"episode_index": torch.arange(12), "frame_index": torch.zeros(12).long()}
    batch = {"chunk": rest + gain * motion, "action": rest + motion, **labels}
    policy = SamplerPolicy(lambda x, noise: x["chunk"] + 0.01 * noise, noise_shape=(10, 3))
    result = evaluate(policy, [batch])
    assert (result.details[""].moving, result.details[""].first_frames, result.metrics["val/start_rate"]) == (
        8,
        12,
        rate,
    )


@pytest.mark.parametrize(
    ("offset", "jitter", "gain", "rate"), [(2, 0, 0, 0), (0, 0.3, 0, 0), (torch.inf, 0, 1, 0), (2, 0.3, 1, 1)]
)
def test_holding_a_pose_that_is_a_little_off_is_no_start(offset, jitter, gain, rate):
    torch.manual_seed(0)
    time = (torch.arange(100)[:, None] + torch.arange(16)).clamp(max=99)[..., None] / 99
    action = (30 + 40 * torch.randn(5, 1, 1, 6).sign() * (3 * time**2 - 2 * time**3)).flatten(0, 1)  # it eases in
    labels = {"episode_index": torch.arange(500) // 100, "frame_index": torch.arange(500) % 100}
    batch = {"chunk": action[:, :1].lerp(action, gain) + offset, "action": action, **labels}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The policy gave non-finite")
        result = evaluate(SamplerPolicy(lambda x, noise: x["chunk"] + jitter * noise, noise_shape=(16, 6)), [batch])
    assert (result.details[""].moving, result.details[""].start_rate) == (5, rate)


def test_frames_that_are_unusable_or_claimed_twice_cost_only_the_parts_that_need_them():
    class Named(Episodes):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"frame_index": f"f{index}"}

    for data in (Named(), ConcatDataset([Episodes(), Episodes((90,) * 6)])):
        detail = evaluate(demonstrator(), data, max_examples=200).details[""]
        assert detail.by_step and detail.by_phase == detail.traces == []


def test_the_standard_error_of_the_robust_error_is_that_of_a_jackknife_over_episodes():
    torch.manual_seed(0)
    sizes = torch.rand(40).exp()
    policy, data = demonstrator(lambda state: sizes[state[:, 0].long()]), Episodes((5,) * 40)
    left_out = [
        evaluate(policy, Subset(data, [at for at in range(200) if at // 5 != episode])).scores[
            "val/robust_action_error"
        ]
        for episode in range(40)
    ]
    expected = np.std(left_out) * 39**0.5
    assert evaluate(policy, data).scores["val/robust_action_error_se"] == pytest.approx(expected, rel=0.02)


def test_the_details_are_stored_and_drawn_on_the_page():
    with RunWriter("run") as writer:
        for step, size in ((1, 0.5), (2, 0.1), (3, torch.nan)):
            with pytest.warns(UserWarning):
                writer.write(result := evaluate(demonstrator(lambda state, size=size: size * (1 + state[:, 2]))), step)
            assert read_scores("run")[-1].by_loader == result.details
    assert len(read_scores("run")[0].by_loader[""].read_traces()) == 2
    page = as_html(build_report(["run"]))
    assert "Step 2 along whole held-out episodes" in page and "starts to move in 100%" in page


def test_every_logger_gets_the_curves_and_tensorboard_the_figures():
    board, table = TensorBoardLogger("board", version=0), CSVLogger("table", version=0)
    best = ModelCheckpoint(monitor="val/robust_action_error")
    make_trainer(VLAEvalCallback(), best, logger=[board, table]).fit(seeded(), loader(), DataLoader(Episodes(), 60))
    assert {"val/error_breakdown", "val/episodes"} <= {*EventAccumulator(board.log_dir).Reload().Tags()["images"]}
    with open(f"{table.log_dir}/metrics.csv") as file:  # noqa: PTH123
        keys = file.readline().strip().split(",")
    assert {"val_by_phase/action_error/5_of_5", "val_by_step/action_error/from_03", "val/start_rate"} <= {*keys}
    assert best.best_model_score == min(each.scores["val/robust_action_error"] for each in read_scores(board.log_dir))
