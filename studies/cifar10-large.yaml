# The settings that cifar10.yaml chose, on a larger network for longer. Nothing is tuned again.
data: cifar10
model: rescnn
threat: {norm: linf, eps: 8/255}
objective: {attack_steps: 2, attack_maximises: guided}
training: {epochs: 30, batch_size: 128, optimizer: muon, lr: 0.2, weight_decay: 5e-4, augment: [shift, flip]}
validation: {examples: 5000, every: 30}
evaluation: {radii: none}
compare:
  seeds: 2
  objectives:
    trades:
      objective: {beta: 6}
      training: {radius_ramp: 0.6}
    adv-comp-sum:
      objective: {tau: 0.4, rho: 2, nu: 0.2, scores: softmax, squared: true}
      training: {radius_ramp: 0.2}
    pgd-at:
      objective: {label_smoothing: 0.2}
      training: {radius_ramp: 0.4}
