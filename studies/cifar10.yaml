# The adversarial table. Every objective has the same optimiser, attack and number of trials.
data: cifar10
model: cnn
threat: {norm: linf, eps: 8/255}
objective: {attack_steps: 2, attack_maximises: guided}
training: {epochs: 8, batch_size: 128, optimizer: muon, lr: 0.2, weight_decay: 5e-4, augment: [flip], radius_ramp: 0.2}
validation: {examples: 5000, every: 8}
evaluation: {radii: none}
compare:
  seeds: 3
  min_clean: trades:objective.beta=6
  confirm: {protocol: autoattack, limit: 1000}
  objectives:
    trades:
      grid:
        - {objective.beta: [6, 3, 10]}
        - {objective.beta: [10, 6, 4.5], training.radius_ramp: 0.6}
    pgd-at:
      grid:
        - {training.radius_ramp: [0.2, 0.6, 1, 0.4]}
        - {training.radius_ramp: 0.4, objective.label_smoothing: [0.2, 0.4]}
    psal:
      objective: {auxiliary: logistic, scores: softmax, squared: true}
      grid:
        - {objective.rho: 1, objective.nu: [1, 0.7]}
        - {objective.rho: 0.5, objective.nu: 2}
        - {objective.rho: 0.2, objective.nu: 7}
        - {objective.rho: 1, objective.nu: 1, training.radius_ramp: 0.6}
        - {objective.rho: 2, objective.nu: 0.33}
    adv-comp-sum:
      objective: {tau: 0.4, scores: softmax, squared: true}
      grid:
        - {objective.rho: 1, objective.nu: [1, 0.5]}
        - {objective.rho: 0.5, objective.nu: 1.5}
        - {objective.rho: 0.2, objective.nu: 2.5}
        - {objective.rho: 1, objective.nu: 0.7, training.radius_ramp: 0.6}
        - {objective.rho: 2, objective.nu: 0.2}
