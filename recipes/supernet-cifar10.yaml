# train_supernet.py: the cifar space by the sandwich rule, for a GPU. Not run at full length.
dataset: cifar10
space: cifar
random-subnets: 2
epochs: 120
batch-size: 256
lr: 0.1
warmup-epochs: 3
clip-grad: 5
shift: 4
val-fraction: 0.1
