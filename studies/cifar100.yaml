# A hundred classes: 60 training images of each CIFAR-100 class. Every objective has five trials.
data: cifar100-subset
model: cnn
threat: {norm: linf, eps: 8/255}
objective: {attack_steps: 2, attack_maximises: guided}
training: {epochs: 20, batch_size: 128, optimizer: muon, lr: 0.2, weight_decay: 5e-4, augment: [shift, flip], radius_ramp: 0.2}
validation: {examples: 1000, every: 20}
evaluation: {radii: none}
compare:
  seeds: 1
  min_clean: 20%
  objectives:
    trades:
      grid: {objective.beta: [3, 6, 12, 24, 48]}
    pgd-at:
      grid:
        - {objective.label_smoothing: 0.2}
        - {training.radius_ramp: 0.6, objective.label_smoothing: [0, 0.2, 0.5]}
        - {training.radius_ramp: 1, objective.label_smoothing: 0.2}
    adv-comp-sum:
      objective: {tau: 0.4, scores: softmax, squared: true}
      grid:
        - {objective.rho: 1, objective.nu: [0.1, 1]}
        - {objective.rho: 0.2, objective.nu: [1, 2.5]}
        - {objective.rho: 0.5, objective.nu: 1.5}
    psal:
      objective: {auxiliary: logistic, scores: softmax, squared: true}
      grid:
        - {objective.rho: 1, objective.nu: [0.5, 1]}
        - {objective.rho: 0.2, objective.nu: [4, 10]}
        - {objective.rho: 0.5, objective.nu: 2}
    psal-exponential:
      objective: {name: psal, auxiliary: exponential, rho: 0.3, scores: softmax, squared: true}
      grid: {objective.nu: [1.5, 3, 6, 12, 24]}
