# train_cifar.py: ResNet-50 on ImageNet. Add --dataset IMAGENET_DIR. Not run at full length.
model: resnet50
image-size: 224
epochs: 90
batch-size: 256
lr: 0.1
momentum: 0.9
weight-decay: 1e-4
label-smoothing: 0.1
warmup-epochs: 5
schedule: multistep
milestones: [30, 60, 80]
gamma: 0.1
