task: squad
train_size: 1500
calibration_size: 0
limit: 1000
base: {precision: bf16, epochs: 1, learning_rate: 0.001, rank: 8, alpha: 16, dropout: 0, weight_decay: 0}
levers:
  - {first_block: 6}
  - {learning_rate: 0.0025}
  - {first_block: 3}
  - {precision: fp32}
  - {epochs: 2}
  - {rank: 32, alpha: 64}
  - {dropout: 0.2}
  - {weight_decay: 1.0}
  - {read_context_once: false}
