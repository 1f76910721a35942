# prune.py distill: a quarter of the parameters in a few epochs. Add --init and --dataset.
max-params: 25%
epochs: 3
regate-patience: 0
patience: 1
lr: 2e-4
