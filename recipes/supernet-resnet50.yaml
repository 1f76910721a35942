# train_supernet.py: the full-size supernet, for 4 GPUs. Add --dataset IMAGENET_DIR. Not run at full length.
space: resnet50
strategy: progressive
opening-epochs: [60, 65, 89]
epochs: 250
batch-size: 256
image-size: 224
augment: hard
lr: 0.2
nesterov: false
weight-decay: 1e-4
schedule: multistep
milestones: [100, 160, 200]
gamma: 0.1
warmup-epochs: 1
clip-grad: 5
val-fraction: 0.02
