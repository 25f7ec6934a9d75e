"""The scored weights are the ones meant, and each checkpoint leads to its own run, config and scale."""

import copy
import io
import pickle
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf

from lightning_vla_eval import VLAEvalCallback, read_records
from lightning_vla_eval.cli.main import main
from lightning_vla_eval.policy import unpickling
from lightning_vla_eval.policy.checkpoints import load_checkpoint
from lightning_vla_eval.records import read_scores
from lightning_vla_eval.records.recipes import as_recipe
from lightning_vla_eval.study import evaluate_checkpoints, make_plan
from tests.analysis.records import build_report
from tests.study.runs import Watched, callback, load_counter, save_counter, write_config
from tests.study.test_planning import Opens
from tests.toys import IS_OLD_LIGHTNING, Counter, Flow, FlowWithLoop, held_out, loader, make_trainer, seeded, slider

pytestmark = pytest.mark.filterwarnings("ignore:You're resuming")
QUIET = {"max_epochs": 1, "enable_progress_bar": False, "enable_model_summary": False}


class Data(LightningDataModule):
    def __init__(self, size: int = 8, folder: Path = Path("data")):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return held_out(self.hparams.size)


class Lenient(Flow):
    def __init__(self, extra: bool = False):
        super().__init__()
        self.strict_loading, self.extra = False, torch.nn.Linear(1, 1) if extra else None


class Unstarted(Flow):
    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(Flow()).requires_grad_(False)

    def configure_eval_policy(self):
        return self.average.configure_eval_policy()


def fit(*options, model="tests.toys.Flow", callbacks=None, file="config.yaml", **trainer):
    data = {"class_path": "tests.study.test_weights.Data"}
    write_config(model, callbacks, file, data=data, trainer=QUIET | trainer, seed_everything=5)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LightningCLI|Experiment logs")
        main(["fit", "--config", file, *options])


def our_warnings(caught):
    return [str(each.message) for each in caught if "lightning_vla_eval" in each.filename]


def test_fit_overwrites_no_config_and_each_checkpoint_gets_its_own(recwarn):
    for logger in (False, {"class_path": "CSVLogger", "init_args": {"save_dir": "logs", "version": 0}}):
        for size in (8, 5):
            fit("--data.size", str(size), logger=logger)
            assert "init_args" not in yaml.safe_load(Path("config.yaml").read_text())["data"]
    for folder in ("checkpoints", "logs"):
        results = evaluate_checkpoints(make_plan([folder]).narrowed(0, None), "out")
        assert len({each.scores["val/energy_score"] for each in results}) == 2
        assert all(each.scores == each.checkpoint.logged["scores"] for each in results)
    assert not our_warnings(recwarn)


def test_an_edited_copy_of_a_saved_config_is_not_taken_for_it():
    fit()
    saved = Path("lightning_logs/version_0/config.yaml")
    saved.with_name("config-new.yaml").write_text(saved.read_text())
    assert [each.file for each in make_plan(["lightning_logs"]).configs.values()] == [saved.resolve()]


@pytest.mark.parametrize("restarts", [True, False])
def test_a_watcher_plays_each_branch_in_the_suite_of_its_own_config(restarts):
    logger, run = {"class_path": "CSVLogger", "init_args": {"save_dir": ".", "version": 0}}, "lightning_logs/version_0"
    saver = {"class_path": "ModelCheckpoint", "init_args": {"filename": "{step}", "save_top_k": -1}}
    for epochs, resume in ((1, []), (2, ["--ckpt_path", f"{run}/checkpoints/step=3.ckpt"])):
        suite = {"class_path": "tests.study.runs.Watched", "init_args": {"max_steps": 4 * epochs}}
        callbacks = [callback(rollouts={"suite": suite, "workers": 0, "episodes": 2}), saver]
        fit(*resume, callbacks=callbacks, logger=logger, max_epochs=epochs)
        if restarts or resume:
            main(["watch", run, "--patience", "0"])
    assert read_records(f"{run}/watch") == read_records(run)
    assert load_checkpoint(f"{run}/watch/best.ckpt")["global_step"] == 6


def test_a_checkpoint_in_another_runs_folder_does_not_get_its_config():
    fit(), fit("--data.size", "5")
    (moved,) = Path("lightning_logs/version_0").rglob("*.ckpt")
    with pytest.raises(ValueError, match="was not saved with"):
        make_plan([moved.rename("lightning_logs/version_1/checkpoints/moved.ckpt")])


@pytest.mark.parametrize("callbacks", [[callback()], []])
def test_a_runs_checkpoints_of_any_kind_and_name_are_one_run(callbacks):
    savers = [{"filename": "best", "save_weights_only": True, "every_n_train_steps": 2}, {"dirpath": "far/away"}]
    fit(callbacks=[*callbacks, *({"class_path": "ModelCheckpoint", "init_args": each} for each in savers)])
    first, second = make_plan(["."]).configs
    assert (first.run, first.branch.id, first.training_seed) == (second.run, second.branch.id, 5)


@pytest.mark.parametrize("options", [{}, {"load": lambda path: load_anything(path), "suite": Watched()}])
def test_a_config_object_costs_a_checkpoint_neither_its_step_nor_its_seed(options):
    state = {"ours": {"run": "a", "training_seed": 3}}
    settings = {"config": SimpleNamespace(width=8, root=Path("data"))}
    settings["config"].part = SimpleNamespace(_parent=settings["config"])
    save_counter("last.ckpt", 20, 7, hyper_parameters=settings, callbacks=state)
    (scored,) = evaluate_checkpoints(make_plan(["last.ckpt"], write_config(), **options), "out")
    assert (scored.evaluation.step, scored.evaluation.training_seed) == (7, 3)
    assert scored.evaluation.branch.recipe.items() >= {"model.config.width": 8, "model.config.root": "data"}.items()
    assert scored.result.metrics["rollout/success"] == 1


def test_hydras_configs_are_read_from_a_module_and_from_a_checkpoint():
    config = OmegaConf.create({"scale": 2, "model": {"scale": "${scale}", "sizes": [8, 4], "home": "${oc.env:HOME}"}})
    assert as_recipe(config.model) == {"scale": 2, "sizes": [8, 4], "home": "${oc.env:HOME}"}
    plan = make_plan([save_counter("a.ckpt", 20, 7, hyper_parameters=config)], write_config(), load=load_anything)
    (scored,) = evaluate_checkpoints(plan, "out")
    assert scored.evaluation.step == 7 and scored.evaluation.branch.recipe["model.model.sizes"] == [8, 4]


def load_anything(path):
    module = Counter()
    module.load_state_dict(torch.load(path, weights_only=False)["state_dict"])
    return module


@pytest.mark.parametrize("is_zip", [True, False])
def test_reading_a_checkpoint_with_objects_runs_none_of_them(is_zip):
    torch.save({"object": Opens(), "weight": torch.ones(2)}, "a.ckpt", _use_new_zipfile_serialization=is_zip)
    assert load_checkpoint("a.ckpt", lazy=True)["weight"].tolist() == [1, 1]
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert unpickling.holds_placeholder(unpickling.load(io.BytesIO(pickle.dumps([Opens()], protocol))))
    assert not Path("ran").exists()


def test_weights_that_were_not_all_loaded_are_refused_or_named():
    model = "tests.study.test_weights.Lenient"
    fit(model=model)
    Path("other.yaml").write_text(
        Path("lightning_logs/version_0/config.yaml").read_text().replace("extra: false", "extra: true")
    )
    with pytest.raises(ValueError, match=r"lacks extra\.weight"):
        evaluate_checkpoints(make_plan(["lightning_logs"], "other.yaml"), "out")

    state = seeded().state_dict()
    torch.save({"state_dict": {f"_orig_mod.{key}": value for key, value in state.items()}}, "compiled.ckpt")
    with pytest.raises(ValueError, match="has the unexpected _orig_mod"):
        evaluate_checkpoints(make_plan(["compiled.ckpt"], "config.yaml"), "out")
    torch.save({"state_dict": state}, "plain.ckpt")
    with pytest.warns(UserWarning, match="Not all weights were loaded"):
        evaluate_checkpoints(make_plan(["plain.ckpt"], "other.yaml"), "out")
    assert "Not all weights" in build_report(["out"]).notes[0]


@pytest.mark.parametrize("prefix", ["", "model."])
def test_a_loading_function_that_loads_nothing_is_named(prefix, recwarn):
    def load(path):
        module = Flow()
        module.load_state_dict(torch.load(path, weights_only=True), strict=False)
        return module.bfloat16().float()

    torch.save({prefix + key: value for key, value in seeded(seed=9).state_dict().items()}, "weights.pt")
    evaluate_checkpoints(make_plan(["weights.pt"], load=load, suite=Watched()).playing(workers=0), "out")
    assert ["seem not to be loaded" in each for each in our_warnings(recwarn)] == [True] * bool(prefix)


def test_an_average_that_has_not_started_is_named():
    path = save_counter("a.ckpt", 1, averaging_state={"n_averaged": torch.tensor(0)})
    for load in (None, load_counter):
        with pytest.warns(UserWarning, match="had not started"):
            evaluate_checkpoints(make_plan([path], write_config(), load=load), "out")


@pytest.mark.parametrize("options", [{"dataloader": held_out()}, {"rollouts": slider()}])
def test_a_copy_that_training_never_updates_is_named_at_the_first_validation(options):
    with pytest.warns(UserWarning, match="step 3: .* the policy has not changed"):
        make_trainer(VLAEvalCallback(**options), max_epochs=1).fit(Unstarted(), loader())
    assert "the policy has not changed" in build_report(["."]).notes[0]


def test_the_commands_name_such_a_copy_too():
    saver = {"class_path": "ModelCheckpoint", "init_args": {"save_top_k": -1}}
    fit(model="tests.study.test_weights.Unstarted", callbacks=[saver], max_epochs=2)
    with pytest.warns(UserWarning, match="Steps 3 and 6 have exactly the same"):
        evaluate_checkpoints(make_plan(["lightning_logs"]), "out")


@pytest.mark.filterwarnings("ignore:This run began with")
@pytest.mark.parametrize(("first", "then"), [("auto", "auto"), (None, "auto"), ("auto", None), ([2.0], "std")])
def test_a_resumed_run_keeps_the_scale_that_it_began_with(first, then):
    for scale, data, epochs, resume in ((first, held_out(), 1, None), (then, held_out(3), 2, "saved/last.ckpt")):
        callbacks = VLAEvalCallback(dataloader=data, action_scale=scale), ModelCheckpoint("saved", save_last=True)
        make_trainer(*callbacks, max_epochs=epochs).fit(seeded(), loader(), ckpt_path=resume)
    before, after = (each.protocol["action_scale"][""] for each in read_scores("."))
    assert before == after and (before is None) == (first is None)


class StaleHead(Flow):
    """The policy runs the trained encoder, and a head that is never updated or saved."""

    def __init__(self):
        super().__init__()
        self.strict_loading, self.average = False, copy.deepcopy(self.head).requires_grad_(False)

    def velocity(self, context, x, t):
        head = self.head if self.training else self.average
        return head(torch.cat([context, x.flatten(1), t[:, None]], dim=1)).view_as(x)

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["average.weight"], checkpoint["state_dict"]["average.bias"]


def test_a_stale_copy_of_one_layer_is_named_in_training_and_in_a_single_checkpoint():
    model = "tests.study.test_weights.StaleHead"
    with pytest.warns(UserWarning, match="The policy runs average, a copy"):
        fit(model=model, default_root_dir="with")
    fit(model=model, callbacks=[], default_root_dir="without")
    with pytest.warns(UserWarning, match="The policy runs average, a copy"):
        (scored,) = evaluate_checkpoints(make_plan(["without"]), "out")
    assert "runs average" in scored.result.cautions[0]


@pytest.mark.skipif(IS_OLD_LIGHTNING, reason="It has no WeightAveraging.")
@pytest.mark.parametrize(("decay", "is_stale"), [(1, True), (0.9999, True), (0.5, False)])
def test_an_average_that_has_hardly_started_is_named(decay, is_stale, recwarn):
    from lightning.pytorch.callbacks import WeightAveraging

    averaging = WeightAveraging(avg_fn=lambda average, new, _: decay * average + (1 - decay) * new, use_buffers=False)
    averaging.on_train_start = lambda *_: averaging._average_model.n_averaged.fill_(
        1
    )  # so that it copies no first step
    make_trainer(VLAEvalCallback(), averaging, num_sanity_val_steps=0).fit(seeded(FlowWithLoop), loader(), held_out())
    assert ["hardly started" in each for each in our_warnings(recwarn)] == [True] * is_stale


def test_validate_checks_a_checkpoint_as_the_commands_do():
    make_trainer(ModelCheckpoint(".", "a")).fit(Lenient(), loader())
    contents = load_checkpoint("a.ckpt")
    torch.save(contents | {"state_dict": {f"_orig_mod.{k}": v for k, v in contents["state_dict"].items()}}, "b.ckpt")
    with pytest.raises(ValueError, match=r"b\.ckpt does not fit the model"):
        make_trainer(VLAEvalCallback()).validate(Lenient(), held_out(), "b.ckpt", verbose=False)
    with pytest.warns(UserWarning, match="Not all weights were loaded"):
        make_trainer(VLAEvalCallback()).validate(Lenient(extra=True), held_out(), "a.ckpt", verbose=False)


@pytest.mark.parametrize("key", ["head.weight", "body.1.running_mean"])
def test_a_small_fine_tuning_or_a_buffer_that_is_not_loaded_is_named(key):
    def pretrained(_):
        module = seeded()
        module.body[1].running_mean += 3
        return module

    state = pretrained(None).state_dict()
    torch.save(state | {key: 1.02 * state[key]}, "tuned.pt")
    with pytest.warns(UserWarning, match="seem not to be loaded"):
        evaluate_checkpoints(make_plan(["tuned.pt"], load=pretrained, suite=Watched()).playing(workers=0), "out")
