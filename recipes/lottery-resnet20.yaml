# prune.py init: lottery tickets with rewinding (Frankle et al. 2020). Each of ten rounds prunes a fifth.
# Not run at full length.
dataset: cifar10
model: resnet20
pruner: magnitude
sparsity: 0.8926
dense-classifier: true
lottery-rounds: 10
rewind-epochs: 2.56  # 1,000 steps
epochs: 160
lr: 0.1
nesterov: false
weight-decay: 1e-4
schedule: multistep
milestones: [80, 120]
