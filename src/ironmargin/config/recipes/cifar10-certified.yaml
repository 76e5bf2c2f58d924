about:
  summary: CIFAR-10 at 2/255 on a laptop, by a small ReLU network trained so that `certify` can prove it robust
data: cifar10
model: provable
threat:
  norm: linf
  eps: 2/255
objective:
  name: certified
  form: mtl-ibp
  alpha: 0.1
  attack_steps: 1
  attack_maximises: term
training:
  epochs: 6
  batch_size: 256
  optimizer: muon
  lr: 0.2
  muon_lr: 0.02
  weight_decay: 0.0005
  decay: linear
  warmup: 0.05
  radius_ramp: 0.4
  average_decay: 0
  augment: [flip]  # a network held to its bounds is too busy fitting to overfit
validation:
  examples: 1024
  every: 6
  select: last
evaluation:
  certify_seconds: 0  # splitting every undecided image would take longer than training
