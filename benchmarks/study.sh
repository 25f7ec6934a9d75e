#!/usr/bin/env bash
# Trains and evaluates all that docs/study.md reports. Run it from the repository's root, into a new folder.
set -euo pipefail
out=${1:-runs/study}
export OMP_NUM_THREADS=1

train() { # name, seed, then the configs that go after the base
  local name=$1 seed=$2 configs=()
  for config in keypoint "${@:3}"; do configs+=(--config "configs/study/$config.yaml"); done
  lightning-vla-eval fit "${configs[@]}" --seed_everything "$seed" --trainer.logger CSVLogger \
    --trainer.logger.save_dir "$out/runs" --trainer.logger.name "$name" --trainer.logger.version "seed_$seed"
}

for encoder in keypoint patch oracle; do
  for seed in 0 1 2; do train $encoder $seed $encoder; done
  lightning-vla-eval evaluate "$out/runs/$encoder" --episodes 100 --output "$out/table/$encoder"
done

lightning-vla-eval evaluate "$out/runs/keypoint" --episodes 100 --max_examples 0 \
  --sweep camera_jitter=0.005,0.01,0.015,0.02,0.03 --output "$out/sweep"

train many 0 many
train few 1 many few

# The ground truth for selection. The replays draw on the episodes that training played.
for run in many/seed_0 few/seed_1; do
  lightning-vla-eval evaluate "$out/runs/$run" --episodes 1000 --conditions in_distribution --max_examples 0 \
    --output "$out/truth/${run%/*}"
done

python benchmarks/study.py "$out"
python benchmarks/selection.py --store "$out/runs/many/seed_0" "$out/truth/many" "$out/runs/few/seed_1" "$out/truth/few"
