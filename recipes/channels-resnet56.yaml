# prune.py channels: the published ResNet-56 at 2.1x and 2.6x fewer MACs. Add its weights as --init.
# It trains for as many epochs as DepGraph (Fang et al. 2023) does after pre-training. Not run at full length.
dataset: cifar10
model: resnet56
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
max-macs: [47.6%, 38.4%]
repeats: 3
epochs: 200
val-fraction: 0  # as in the paper, all images train and the last epoch counts
lr: 0.01
weight-decay: 5e-4
test-curve: false
log-every: 1000
