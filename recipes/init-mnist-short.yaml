# prune.py init: the five pruners on LeNet-300-100 and MNIST, from compression 0 to 2.5, in minutes on a CPU.
dataset: mnist
model: lenet300
pruner: [random, magnitude, snip, grasp, synflow]
compression: [0, 0.5, 1, 1.5, 2, 2.5]
augment: none
epochs: 3
lr: 0.05
warmup-epochs: 0.3
test-curve: false
log-every: 1000
