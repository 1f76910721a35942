# train_cifar.py: a new head on a frozen, pretrained ResNet-18. Add --dataset IMAGE_FOLDER.
init: hf:timm/resnet18.a1_in1k
freeze-backbone: true
head-dropout: 0.2
epochs: 8
batch-size: 16
optimizer: adamw
lr: 5e-3
weight-decay: 1e-2
