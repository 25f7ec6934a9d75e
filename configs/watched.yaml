# Training without the callback, for `lightning-vla-eval watch runs/watched/version_0 --suite Tabletop` to follow.
seed_everything: 0
model:
  class_path: lightning_vla_eval.minivla.MiniVLA
data:
  class_path: lightning_vla_eval.minivla.TabletopData
trainer:
  max_steps: 4000
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args:
      save_dir: runs
      name: watched
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        every_n_train_steps: 500
