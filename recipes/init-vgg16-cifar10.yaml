# prune.py init: the sweep of Tanaka et al. (2020), on VGG-16 and CIFAR-10.
# Not run at full length.
dataset: cifar10
model: vgg16
pruner: [random, magnitude, snip, grasp, synflow]
compression: [0, 0.5, 1, 1.5, 2, 2.5, 3]
epochs: 160
lr: 0.1
weight-decay: 1e-4
schedule: multistep
milestones: [60, 120]
