# Without a simulator. Give it after a config that names the model and the data:
# lightning-vla-eval fit --config configs/minivla.yaml --config configs/held_out_only.yaml
trainer:
  callbacks:
    - class_path: lightning_vla_eval.VLAEvalCallback
      init_args:
        rollouts: null
        num_samples: 16
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        monitor: val/robust_action_error
        mode: min
        save_top_k: 3
    # The latest state, to resume from.
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        filename: latest
