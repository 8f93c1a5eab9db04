task: squad
train_size: 1500
calibration_size: 0
limit: 1000
base: {epochs: 1}
levers:
  - {preset: fast}
