# search_ga.py: a smaller ResNet-50 for a few hundred pictures, on two CPU cores. Add --dataset IMAGE_FOLDER.
# Not run at full length.
init: hf:timm/resnet50.a1_in1k
max-macs: 60%
population: 9
generations: 2
val-fraction: 0.3
calibration-images: 128
image-size: 128
augment: standard
epochs: 3
batch-size: 16
optimizer: adamw
lr: 3e-4
head-lr: 3e-3
warmup-epochs: 0.5
