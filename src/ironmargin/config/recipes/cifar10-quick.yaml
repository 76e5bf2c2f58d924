about:
  summary: CIFAR-10 at 8/255 on a laptop, by a small residual network, two guided attack steps and Muon
data: cifar10
model: rescnn
threat:
  norm: linf
  eps: 8/255
objective:
  name: adv-comp-sum
  tau: 0.4
  rho: 1
  nu: 0.9
  attack_steps: 2
  attack_maximises: guided
training:
  epochs: 60
  batch_size: 128
  optimizer: muon
  lr: 0.2
  muon_lr: 0.02
  decay: linear
  warmup: 0.05
  radius_ramp: 0.2
  augment: [shift, shift, flip]  # as far as a crop, but mostly less and with no black border
validation:
  examples: 1024
  every: 15
  select: last  # 1,024 images cannot tell the late epochs apart
