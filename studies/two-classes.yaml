# Two classes: scikit-learn's breast-cancer table, which docs/data.md writes to cancer.csv.
data: {source: cancer.csv, label: diagnosis}
model: mlp
threat: {norm: linf, eps: 0.25, plain: true}
objective: {attack_steps: 2, attack_maximises: guided}
training: {epochs: 100, batch_size: 32, optimizer: sgd, lr: 0.2, weight_decay: 3e-3, radius_ramp: 0.2}
validation: {examples: 100, every: 100}
evaluation: {radii: none}
compare:
  seeds: 1
  objectives:
    trades:
      grid: {objective.beta: [3, 6, 12, 1.5]}
    pgd-at:
      grid: {objective.label_smoothing: [0.2, 0, 0.1, 0.4]}
    adv-comp-sum:
      objective: {tau: 0.4, scores: softmax, squared: true}
      grid:
        - {objective.rho: 1, objective.nu: [0.3, 1, 3]}
        - {objective.rho: 0.5, objective.nu: 1.5}
    psal:
      objective: {auxiliary: logistic, scores: softmax, squared: true}
      grid:
        - {objective.rho: 1, objective.nu: [0.3, 1, 3]}
        - {objective.rho: 0.5, objective.nu: 2}
