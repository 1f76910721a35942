# train_retinaface.py: a few hundred pictures, on a CPU. Add --backbone-init and --labels.
image-size: 320
epochs: 70
batch-size: 10
optimizer: adamw
lr: 3e-3
weight-decay: 0.05
warmup-epochs: 2
clip-grad: 10
log-every: 1000
