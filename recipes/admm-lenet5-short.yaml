# prune.py admm: one short round on a trained LeNet-5. Add --init and --sparsity, and chain rounds by --init.
dataset: mnist
progressive: true
admm-epochs: 4
admm-period: 0.25
rho: 0.003
rho-growth: 1.3
epochs: 3
lr: 0.03
weight-decay: 1e-4
