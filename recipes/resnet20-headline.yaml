# prune.py channels: a ResNet-20 for int8. Add the published ResNet-20 as --init, with its --model, --mean and --std.
dataset: cifar10
max-macs: 60%
max-params: 70%
width-multiple: 8
epochs: 4
val-fraction: 0
test-curve: false
