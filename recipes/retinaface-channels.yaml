# prune.py channels: a face detector at 70% of its MACs, on a CPU. Add --init, --labels and --evaluate.
max-macs: 70%
width-multiple: 8
image-size: 320
calibration-images: 128
epochs: 0
