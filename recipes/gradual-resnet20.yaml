# prune.py gradual: the cubic ramp of Zhu and Gupta (2017), inside ResNet-20's usual CIFAR-10 training.
# Not run at full length.
dataset: cifar10
model: resnet20
sparsity: 0.9
allocation: uniform
start-epoch: 20
prune-every: 1
prunings: 80
epochs: 160
lr: 0.1
weight-decay: 1e-4
schedule: multistep
milestones: [80, 120]
