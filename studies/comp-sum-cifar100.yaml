# The comp-sum losses with no adversary, on 60 training images of each CIFAR-100 class. Each τ gets its own rate.
data: cifar100-subset
model: cnn
threat: {norm: linf, eps: 8/255}
training: {epochs: 20, batch_size: 128, optimizer: sgd, weight_decay: 5e-4, augment: [shift, flip], radius_ramp: 0}
validation: {examples: 1000, every: 20}
evaluation: {radii: none}
compare:
  seeds: 3
  baseline: τ = 1
  grid: {training.lr: [0.0125, 0.05, 0.2, 0.8]}
  objectives:
    τ = 0:
      objective: {name: standard, tau: 0}
    τ = 0.5:
      objective: {name: standard, tau: 0.5}
    τ = 1:
      objective: {name: standard, tau: 1}
    τ = 1.5:
      objective: {name: standard, tau: 1.5}
    τ = 2:
      objective: {name: standard, tau: 2}
