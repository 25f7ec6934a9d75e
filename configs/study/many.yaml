# For selection: 16 checkpoints, each with 200 episodes in distribution.
data:
  init_args:
    batch_size: 64
trainer:
  val_check_interval: 250
  callbacks:
    - class_path: lightning_vla_eval.VLAEvalCallback
      init_args:
        rollouts:
          suite:
            class_path: lightning_vla_eval.suites.Tabletop
          episodes: 200
          conditions: [in_distribution]
          workers: 0
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        filename: "{step}"
        every_n_train_steps: 250
        save_top_k: -1
