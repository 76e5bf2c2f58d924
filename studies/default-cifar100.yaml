# The trainer's default objective against the most robust choice of cifar100.yaml, with seeds to measure the noise.
data: cifar100-subset
model: cnn
threat: {norm: linf, eps: 8/255}
objective: {attack_steps: 2, attack_maximises: guided}
training: {epochs: 20, batch_size: 128, optimizer: muon, lr: 0.2, weight_decay: 5e-4, augment: [shift, flip], radius_ramp: 0.2}
validation: {examples: 1000, every: 20}
evaluation: {radii: none}
compare:
  seeds: 3
  objectives:
    trades:
      objective: {beta: 48}
    pgd-at:
      objective: {label_smoothing: 0.2}
