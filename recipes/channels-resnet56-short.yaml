# prune.py channels: the published ResNet-56 at 2.1x and 2.6x fewer MACs, with 10 epochs. Add its weights as --init.
# Only the first size has been run.
dataset: cifar10
model: resnet56
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
max-macs: [47.6%, 38.4%]
epochs: 10
val-fraction: 0  # as in the paper, all images train and the last epoch counts
lr: 0.01
test-curve: false
log-every: 1000
