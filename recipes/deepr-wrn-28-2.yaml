# prune.py sparse: DeepR (Bellec et al. 2018) on WRN-28-2 and CIFAR-10, as Mostafa and Wang (2019) ran it.
# Not run at full length.
dataset: cifar10
model: wrn-28-2
method: deepr
sparsity: 0.9
allocation: uniform
rescale: false
schedule-file: schedules/wrn-28-2.yaml
epochs: 200
batch-size: 100
lr: 0.1
weight-decay: 0
l1: 1e-5
