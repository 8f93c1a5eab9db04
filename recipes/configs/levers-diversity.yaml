task: squad
train_size: 800
calibration_size: 0
limit: 800
members: 5
base: {epochs: 1, learning_rate: 0.002, unanswerable: 0}
levers:
  - {diversity: bootstrap}
  - {diversity: mixed}
  - {diversity: repulsion}
  - {diversity: mc_dropout, dropout: 0.2}
  - {diversity: mc_dropout, dropout: 0.2, epochs: 5}
  - {epochs: 2}
