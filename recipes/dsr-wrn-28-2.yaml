# prune.py sparse: dynamic sparse reparameterisation (Mostafa and Wang 2019) of WRN-28-2 on CIFAR-10.
# Not run at full length.
dataset: cifar10
model: wrn-28-2
method: dsr
prune-count: 20000
sparsity: 0.9
allocation: uniform
rescale: false
schedule-file: schedules/wrn-28-2.yaml
epochs: 200
batch-size: 100
lr: 0.1
weight-decay: 5e-4
