_instantiator: lightning.pytorch.cli.instantiate_module
learning_rate: 0.04
spread: 0.05
