task: squad
train_size: 800
calibration_size: 0
limit: 600
members: 10
base: {epochs: 1, learning_rate: 0.002, unanswerable: 0}
levers:
  - {shared_blocks: 8}
