# Checks the length of our run in benchmarks/time_to_robustness.py, on held-out images.
data: cifar10
model: cnn
threat: {norm: linf, eps: 8/255}
objective: {attack_steps: 1}
training: {batch_size: 128, optimizer: muon, lr: 0.2, muon_lr: 0.02, decay: linear, warmup: 0.05, radius_ramp: 0.6, augment: [crop, flip]}
validation: {examples: 5000, every: 10}
evaluation: {split: validation, radii: none}
compare:
  seeds: 1
  objectives: [pgd-at]
  grid: {training.epochs: [5, 6]}
