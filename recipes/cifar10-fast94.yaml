# train_cifar.py: cifar10-airbench's full-width network, by Keller Jordan, for about 94% on CIFAR-10 with --tta.
dataset: cifar10
model: fastnet
widths: [64, 256, 256]
epochs: 9
early-size: 24
early-epochs: 4
batch-size: 1000
optimizer: muon
lr: 0.18
muon-momentum: 0.6
# These rates are large because the head divides its input by its width, and the loss is a mean.
bias-lr: 53
head-lr: 670
momentum: 0.85
weight-decay: 2e-3
decay-all: true
schedule: linear
label-smoothing: 0.2
flip: alternate
shift: 2
padding: reflect
test-curve: false
tta: true
