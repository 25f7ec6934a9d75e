"""The evaluator without a Trainer, and in a loop of the user's own."""

import json
import pickle
import random
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, Metric, MetricCollection

from lightning_vla_eval import (
    EnergyScore,
    Evaluator,
    RunWriter,
    SamplerPolicy,
    VLAEvalCallback,
    read_records,
    run_rollouts,
)
from tests.analysis.records import build_report
from tests.slider import Slider
from tests.toys import (
    CHUNK,
    Chaotic,
    Demos,
    Stream,
    constant_policy,
    held_out,
    loader,
    make_trainer,
    noisy_policy,
    rank_environments,
    run_together,
    scores,
    seeded,
    slider,
    worker_processes,
)


class CountedValues(Metric):
    """The sum of the demonstrated values that count. It keeps a list, and spoils its arguments."""

    higher_is_better = True

    def __init__(self):
        super().__init__()
        self.add_state("values", [], dist_reduce_fx="cat")

    def update(self, samples, target, mask):
        assert samples.shape[2:] == target.shape[1:] == mask.shape[1:] == CHUNK
        self.values.append(target[mask])
        for each in (samples, target, mask):
            each.zero_()

    def compute(self):
        return torch.cat(list(self.values)).sum() if isinstance(self.values, list) else self.values.sum()


def counted_sum(data):
    return sum(item["action"][~item["action_is_pad"]].sum().item() for item in map(data.__getitem__, range(len(data))))


@pytest.mark.parametrize("seed", range(4))
def test_the_evaluator_gives_the_callback_s_keys_and_numbers(seed):
    rng = random.Random(seed)
    options = {
        "dataloader": [held_out(rng.randint(5, 20)) for _ in range(rng.randint(1, 2))],
        "rollouts": slider(Slider(tasks="ab"[: rng.randint(1, 2)]), episodes=rng.randint(2, 5)),
        "max_examples": rng.choice([None, 7]),
        "action_scale": rng.choice([None, "std", [2.0]]),
        "name": rng.choice([None, "ema"]),
        "metrics": {"counted": CountedValues()},
        "seed": seed,
    }
    callback, module = VLAEvalCallback(**options), seeded()
    (logged,) = make_trainer(callback).validate(module, verbose=False)
    with Evaluator(**options) as evaluator:
        result = evaluator.evaluate(module.configure_eval_policy())
        monitorable = evaluator.check(module.configure_eval_policy())

    assert result.metrics.keys() == logged.keys() == result.modes.keys()
    assert scores(result.metrics) == pytest.approx(scores(logged), rel=1e-6)
    assert result.episodes == callback.last_evaluation.episodes
    assert {key: mode for key, mode in result.modes.items() if mode or "val_by_" not in key} == monitorable
    assert pickle.loads(pickle.dumps(result)).metrics == result.metrics


@pytest.mark.filterwarnings("ignore:The simulator broke")
def test_a_result_knows_its_modes_and_counts_errors_against_a_checkpoint():
    suite = Slider("raise", victims=[("in_distribution", 0)])
    result = Evaluator(dataloader=held_out(), rollouts=slider(suite)).evaluate(
        SamplerPolicy(lambda observation, noise: 1 + noise / 100, noise_shape=CHUNK)
    )
    assert (result.metrics["rollout/success"], result.monitor_values["rollout/success"]) == (1, 5 / 6)
    keys = "val/energy_score", "val/sample_spread", "rollout/score", "rollout/errors"
    assert [result.modes[key] for key in keys] == ["min", None, "max", "min"]


def test_workers_stay_warm_until_the_block_ends():
    with Evaluator(rollouts=slider(workers=1)) as evaluator:
        first, workers = evaluator.evaluate(noisy_policy()), worker_processes()
        assert evaluator.evaluate(noisy_policy()).episodes == first.episodes and worker_processes() == workers != []
    assert not worker_processes() and first.protocol["split"] == "validation"


def test_a_network_s_outcomes_are_the_same_at_any_number_of_workers_and_no_row_is_padding():
    torch.manual_seed(0)
    network, rows = Chaotic(13, 4), []
    network.register_forward_hook(lambda _, __, output: rows.append(len(output)))
    policy = SamplerPolicy(network, noise_shape=CHUNK)
    policy.repeats = False  # or the check for state would call it too
    first = run_rollouts(policy, slider(episodes=7, max_batch=5))
    assert sum(rows) == sum(-(-episode.steps // 2) for episode in first)
    assert all(run_rollouts(policy, slider(episodes=7, max_batch=5, workers=count)) == first for count in (1, 3))


@pytest.mark.parametrize("wrap", [lambda data: data, Stream])
def test_a_user_s_metric_sees_each_example_once_in_the_data_s_units_and_changes_no_other_score(wrap):
    data, policy = DataLoader(wrap(Demos(23)), 4), seeded().configure_eval_policy()
    own = {"counted": CountedValues(), "euclidean": EnergyScore("euclidean")}
    evaluator = Evaluator(dataloader=data, metrics=MetricCollection(own), action_scale=[10.0])
    first, second = evaluator.evaluate(policy), evaluator.evaluate(policy)

    assert first.scores == second.scores and first.scores["val/counted"] == pytest.approx(counted_sum(Demos(23)))
    assert Evaluator(dataloader=data, action_scale=[10.0]).evaluate(policy).scores.items() < first.scores.items()
    assert (first.modes["val/counted"], first.modes["val/euclidean"]) == ("max", "min")


def test_a_user_s_metric_can_be_monitored_in_its_own_mode_only():
    def fit(mode):
        best = ModelCheckpoint(monitor="val/counted", mode=mode)
        make_trainer(VLAEvalCallback(metrics={"counted": CountedValues()}), best).fit(seeded(), loader(), held_out())
        return best.best_model_score.item()

    assert fit("max") == pytest.approx(counted_sum(Demos(10, seed=1)))
    with pytest.raises(ValueError, match="Pass mode='max'"):
        fit("min")


class Several(CountedValues):
    def compute(self):
        return {"a": torch.ones(()), "b": torch.ones(())}


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"energy_score": MeanMetric()}, "val/energy_score is logged already"),
        ({"a/b": MeanMetric()}, "may hold letters"),
        ({"mine": EnergyScore}, "instance of torchmetrics.Metric"),
        ([EnergyScore()], "must map names to metrics"),
        ({"mine": Several()}, r"metrics\['mine'\].compute\(\) must return one number"),
    ],
)
def test_a_bad_metric_is_named(metrics, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Evaluator(dataloader=held_out(), metrics=metrics).evaluate(noisy_policy())


@pytest.mark.parametrize("num_samples", [8, 70])
def test_the_pass_runs_the_public_classes_on_one_product_of_the_residuals(monkeypatch, num_samples):
    products, computed, bmm, compute = [], [], torch.bmm, EnergyScore.compute
    monkeypatch.setattr(torch, "bmm", lambda *pair: products.append(1) or bmm(*pair))
    monkeypatch.setattr(EnergyScore, "compute", lambda self: computed.append(compute(self)) or computed[-1])
    result = Evaluator(dataloader=held_out(), num_samples=num_samples).evaluate(noisy_policy())
    assert len(products) == 1 and computed == [result.metrics["val/energy_score"]]


@pytest.mark.parametrize(
    ("options", "policy", "message"),
    [
        (
            {"rollouts": slider(prepare=lambda o: {"observation.state": 1e3 * o["observation.state"]})},
            None,
            "values in",
        ),
        ({"training_dataloader": held_out()}, None, "shares examples with the training set"),
        ({"rollouts": slider()}, SamplerPolicy(lambda _, noise: 500 * noise, noise_shape=CHUNK), "far outside"),
        ({}, SamplerPolicy(lambda _, noise: 0 * noise, noise_shape=CHUNK), "are identical"),
    ],
)
def test_each_check_runs_without_a_trainer_and_warns_once(options, policy, message):
    evaluator = Evaluator(dataloader=held_out(), **options)
    with pytest.warns(UserWarning, match=message) as caught:
        for _ in range(2):
            evaluator.evaluate(policy or noisy_policy())
    assert len(caught) == 1


def test_a_plain_loop_gets_curves_clips_and_records_that_report_reads():
    with Evaluator(rollouts=slider()) as evaluator, RunWriter("run", training_seed=3) as writer:
        for step, speed in ((10, 0.0), (20, 1.0)):
            writer.write(evaluator.evaluate(constant_policy(speed), videos=True), step)
    with RunWriter("run", 3, run=writer.run) as resumed:
        resumed.write(Evaluator(rollouts=slider()).evaluate(constant_policy(1.0)), 30)

    events = EventAccumulator("run").Reload()
    assert sorted((point.step, point.value) for point in events.Scalars("rollout/success")) == [
        (10, 0),
        (20, 1),
        (30, 1),
    ]
    assert {"failure/slow", "rollout/success_by_axis"} <= set(events.Tags()["images"])
    report = build_report(["run"])
    assert (report.source.steps, report.conditions[0].mean) == ({3: 30}, 1)


def test_the_networks_of_a_plain_object_whose_method_samples_are_put_in_eval_mode():
    class Workspace:
        def __init__(self):
            self.norm = torch.nn.BatchNorm1d(3)

        def sample(self, observation, noise):
            return self.norm(observation["observation.state"])[:, :1, None] + noise

    workspace = Workspace()
    Evaluator(dataloader=held_out()).evaluate(SamplerPolicy(workspace.sample, noise_shape=CHUNK))
    assert workspace.norm.num_batches_tracked == 0 and workspace.norm.training


def test_a_held_out_set_that_grows_is_chosen_again():
    data = held_out(4)
    evaluator = Evaluator(dataloader=data, metrics={"counted": CountedValues()})
    evaluator.evaluate(noisy_policy())
    vars(data.dataset).update(vars(Demos(9)))
    assert evaluator.evaluate(noisy_policy()).scores["val/counted"] == pytest.approx(counted_sum(Demos(9)))


class MeanTarget(MeanMetric):
    def update(self, samples, target, mask):
        super().update(target[mask])


def accelerate_loop():
    from accelerate import Accelerator

    accelerator, module = Accelerator(cpu=True), seeded()
    module.body[1].running_mean += accelerator.process_index  # as training leaves it
    module.head, data = accelerator.prepare(module.head, DataLoader(Demos(11), 4))
    own = {"counted": CountedValues(), "unsynced": MeanTarget(sync_on_compute=False)}
    stream = accelerator.prepare(DataLoader(Stream(Demos(11)), 4))
    streamed = Evaluator(dataloader=stream, metrics=own).evaluate(noisy_policy())
    assert streamed.scores["val/counted"] == pytest.approx(counted_sum(Demos(11)))
    with (
        Evaluator(dataloader=data, rollouts=slider(), metrics=own) as evaluator,
        RunWriter(f"run{accelerator.num_processes}") as writer,
    ):
        writer.write(result := evaluator.evaluate(module.configure_eval_policy()), 1)
    Path(f"{accelerator.process_index}of{accelerator.num_processes}").write_text(json.dumps(scores(result.metrics)))


def test_an_accelerate_loop_on_two_processes_gives_the_numbers_of_one():
    source = "from tests.evaluation.test_evaluator import accelerate_loop; accelerate_loop()"
    run_together("-c", source, environments=[{}, *rank_environments(2)])
    alone, *ranks = (json.loads(Path(name).read_text()) for name in ("0of1", "0of2", "1of2"))
    assert ranks[0] == ranks[1] == pytest.approx(alone, rel=1e-5)
    assert alone["val/counted"] == pytest.approx(counted_sum(Demos(11)))
    assert [len(each.episodes) for each in read_records("run2")] == [18] and len(
        list(Path("run2").glob("events*"))
    ) == 1
