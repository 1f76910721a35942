# search_ga.py: a smaller ResNet-50 for a few hundred pictures, on two CPU cores. Add --dataset IMAGE_FOLDER.
init: hf:timm/resnet50.a1_in1k
fitness: head
max-macs: 60%
evaluations: 16
val-fraction: 0.1
calibration-images: 128
image-size: 128
augment: hard  # its crops keep most of a picture; those of `standard` gained nothing on CIFAR-10
epochs: 3
batch-size: 16
# These three count only with --source-dataset.
source-image-size: 128
source-batch-size: 32
source-epochs: 1
