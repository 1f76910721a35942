# train_cifar.py: VGG-16 with BatchNorm on CIFAR-10. Not run at full length.
dataset: cifar10
model: vgg16
epochs: 300
batch-size: 128
lr: 0.1
momentum: 0.9
weight-decay: 5e-4
decay-all: true
schedule: multistep
milestones: [150, 225]
gamma: 0.1
