# train_cifar.py: torchvision's ResNet-18, with its ImageNet stem, on CIFAR-10. Not run at full length.
dataset: cifar10
model: resnet18
epochs: 100
batch-size: 128
lr: 0.1
momentum: 0.9
weight-decay: 5e-4
decay-all: true
schedule: multistep
milestones: [50, 80]
gamma: 0.1
