# train_retinaface.py: the schedule of biubug6's MobileNet-0.25 weights. Add --backbone-init. Not run at full length.
image-size: 640
batch-size: 32
epochs: 250
lr: 1e-3
decay-all: true
warmup-epochs: 0
schedule: multistep
milestones: [190, 220]
