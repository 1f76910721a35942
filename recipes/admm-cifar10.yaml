# prune.py admm: a long round, with the rising rho and the retraining tricks of Ye et al. (2019). Add --init and --ratios.
# Not run at full length.
dataset: cifar10
progressive: true
admm-epochs: 120
admm-period: 9
rho: 0.001
rho-growth: 1.3
epochs: 100
lr: 0.01
warmup-epochs: 4
label-smoothing: 0.1
mixup: 0.3
