# prune.py sparse: LeNet-300-100 on MNIST at 90% sparsity, in a few minutes on a CPU. Add --method.
dataset: mnist
model: lenet300
batchnorm: true
sparsity: 0.9
val-fraction: 0.1
augment: none
epochs: 25
batch-size: 100
lr: 0.1
weight-decay: 5e-4
label-smoothing: 0.1
warmup-epochs: 0.5
test-curve: false
log-every: 1000
