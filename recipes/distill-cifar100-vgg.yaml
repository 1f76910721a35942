# prune.py distill: the loss weights for a VGG on CIFAR-100. Add --init, and --max-params for a budget.
# Not run at full length.
dataset: cifar100
epochs: 100
lr: 1e-4
label-weight: 10
teacher-weight: 1
gate-weight: 2
