# lightning.pytorch==2.6.6
seed_everything: 7
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: .
      name: logs
      version: null
      prefix: ''
      flush_logs_every_n_steps: 100
  callbacks:
  - class_path: lightning_vla_eval.VLAEvalCallback
    init_args:
      policy: null
      dataloader: null
      unpack: null
      num_samples: 8
      max_examples: 2048
      rollouts:
        suite:
          class_path: tests.format_1.parts.Track
          init_args:
            max_steps: 12
        episodes: 4
        conditions: null
        split: null
        execute: null
        prepare: null
        workers: 0
        max_batch: null
        timeout: null
        every_n_validations: 1
        seed: 0
        first_episode: 0
      name: null
      seed: 0
      action_scale: null
      action_groups: null
      executed: null
  - class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:
      dirpath: null
      filename: '{step}'
      monitor: val/energy_score
      verbose: false
      save_last: null
      save_top_k: -1
      save_on_exception: false
      save_weights_only: false
      mode: min
      auto_insert_metric_name: true
      every_n_train_steps: null
      train_time_interval: null
      every_n_epochs: null
      save_on_train_epoch_end: null
      enable_version_counter: true
  - class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:
      dirpath: null
      filename: weights
      monitor: null
      verbose: false
      save_last: null
      save_top_k: 1
      save_on_exception: false
      save_weights_only: true
      mode: min
      auto_insert_metric_name: true
      every_n_train_steps: null
      train_time_interval: null
      every_n_epochs: null
      save_on_train_epoch_end: null
      enable_version_counter: true
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 12
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 4
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: tests.format_1.parts.Model
  init_args:
    learning_rate: 0.04
    spread: 0.05
data:
  class_path: tests.format_1.parts.Data
optimizer: null
lr_scheduler: null
ckpt_path: logs/version_0/checkpoints/step=4.ckpt
weights_only: null
