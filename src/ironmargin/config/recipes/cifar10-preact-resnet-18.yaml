about:
  summary: CIFAR-10 at 8/255 in minutes on one GPU, by the methods of cifar10-quick. It has not been run or tuned
data: cifar10
model:
  spec: preact-resnet-18
  activation: silu
threat:
  norm: linf
  eps: 8/255
objective:
  name: adv-comp-sum
  tau: 0.4
  rho: 1
  nu: 1
  attack_steps: 3
  attack_step_size: [1.25, 0.75, 0.5]
  attack_maximises: guided
training:
  epochs: 30
  batch_size: 512
  optimizer: muon
  lr: 0.4
  muon_lr: 0.04
  decay: linear
  warmup: 0.05
  radius_ramp: 0.1
  augment: [crop, flip]
validation:
  examples: 1024
  every: 3
