# The settings that cifar10.yaml chose, with the label smoothing that helped PGD-AT there. Held-out images only.
data: cifar10
model: cnn
threat: {norm: linf, eps: 8/255}
objective: {attack_steps: 2, attack_maximises: guided, label_smoothing: 0.2}
training: {epochs: 8, batch_size: 128, optimizer: muon, lr: 0.2, weight_decay: 5e-4, augment: [flip], radius_ramp: 0.2}
validation: {examples: 5000, every: 8}
evaluation: {split: validation, radii: none}
compare:
  seeds: 1
  objectives:
    trades:
      objective: {beta: 6}
      training: {radius_ramp: 0.6}
    pgd-at: {}  # the trainer's default
    psal:
      objective: {auxiliary: logistic, rho: 1, nu: 0.7, scores: softmax, squared: true}
    adv-comp-sum:
      objective: {tau: 0.4, rho: 2, nu: 0.2, scores: softmax, squared: true}
