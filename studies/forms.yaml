# Which form of ADV-COMP-SUM to use: one change at a time, on held-out images, trained as in cifar10.yaml.
data: cifar10
model: cnn
threat: {norm: linf, eps: 8/255}
objective: {attack_steps: 2, attack_maximises: guided}
training: {epochs: 8, batch_size: 128, optimizer: muon, lr: 0.2, weight_decay: 5e-4, augment: [flip], radius_ramp: 0.2}
validation: {examples: 5000, every: 8}
evaluation: {split: validation, radii: none}
compare:
  seeds: 1
  objectives:
    default:
      objective: {name: adv-comp-sum, tau: 0.4, rho: 0.5, nu: 1.5, scores: softmax, squared: true}
    logits:
      objective: {name: adv-comp-sum, tau: 0.4, rho: 1, nu: 0.3, scores: logits, squared: true}
    plain norm:
      objective: {name: adv-comp-sum, tau: 0.4, rho: 0.5, nu: 1, scores: softmax, squared: false}
    plain norm, larger ν:
      objective: {name: adv-comp-sum, tau: 0.4, rho: 0.5, nu: 1.5, scores: softmax, squared: false}
    τ = 1:
      objective: {name: adv-comp-sum, tau: 1, rho: 0.5, nu: 0.5, scores: softmax, squared: true}
    τ = 1, smaller ν:
      objective: {name: adv-comp-sum, tau: 1, rho: 0.5, nu: 0.25, scores: softmax, squared: true}
    guaranteed:
      objective: {name: adv-comp-sum, tau: 0.4, rho: 1, nu: 3, scores: logits, squared: false}
    guaranteed, smaller ν:
      objective: {name: adv-comp-sum, tau: 0.4, rho: 1, nu: 1, scores: logits, squared: false}
