# train_supernet.py: a short run on CIFAR-10 that two CPU cores can finish.
dataset: cifar10
space: tiny
epochs: 4
lr: 0.2
weight-decay: 3e-4
shift: 2
val-fraction: 0.1
