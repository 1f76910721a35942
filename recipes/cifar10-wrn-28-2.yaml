# train_cifar.py: WRN-28-2 on CIFAR-10, as in Zagoruyko and Komodakis (2016). Not run at full length.
dataset: cifar10
model: wrn-28-2
epochs: 200
batch-size: 128
lr: 0.1
momentum: 0.9
nesterov: true
weight-decay: 5e-4
decay-all: true
schedule: multistep
milestones: [60, 120, 160]
gamma: 0.2
padding: reflect
