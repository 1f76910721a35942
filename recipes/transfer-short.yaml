# search_ga.py: a smaller ResNet-50 for a few hundred pictures, on two CPU cores. Add --dataset IMAGE_FOLDER.
init: hf:timm/resnet50.a1_in1k
fitness: finetune
max-macs: 60%
population: 8
generations: 2
halving: 1  # after one epoch of eleven steps, the candidates are all near chance
val-fraction: 0.3
calibration-images: 128
image-size: 128
augment: standard
epochs: 3
batch-size: 16
optimizer: adamw
lr: 3e-4
head-lr: 1e-2
warmup-epochs: 0.5
