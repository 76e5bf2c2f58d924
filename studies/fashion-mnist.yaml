# Fashion-MNIST, with every loss at its default settings and no tuning.
data: fashion-mnist
model: cnn
threat: {norm: linf, eps: 0.1}
objective: {attack_steps: 2, attack_maximises: guided}
training: {epochs: 8, batch_size: 128, optimizer: muon, lr: 0.2, weight_decay: 5e-4, augment: [], radius_ramp: 0.2}
validation: {examples: 5000, every: 8}
evaluation: {radii: none}
compare:
  seeds: 1
  objectives:
    trades:
      objective: {beta: 6}
    adv-comp-sum:
      objective: {tau: 0.4, rho: 0.5, nu: 1.5, scores: softmax, squared: true}
    psal:
      objective: {auxiliary: logistic, rho: 0.5, nu: 2, scores: softmax, squared: true}
