about:
  summary: Make a pretrained image model robust on your own classes. Give it as --model timm:NAME or as --weights.
objective:
  name: pgd-at
  attack_steps: 2
  attack_batch_norm: batch  # the pretrained running statistics are of other data
training:
  epochs: 11
  batch_size: 32
  optimizer: adamw
  backbone_lr_scale: 0.3
  weight_decay: 0.05
  augment: [resized-crop, flip]
  radius_delay: 0.2  # the model learns the new classes first, and those epochs are cheap
  radius_ramp: 0.3
validation:
  every: 4  # on a small set, one validation takes about as long as an epoch
