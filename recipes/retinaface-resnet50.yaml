# train_retinaface.py: the schedule of biubug6's ResNet-50 weights. Add --backbone-init. Not run at full length.
backbone: resnet50
image-size: 840
batch-size: 24
epochs: 100
lr: 1e-3
decay-all: true
warmup-epochs: 0
schedule: multistep
milestones: [70, 90]
