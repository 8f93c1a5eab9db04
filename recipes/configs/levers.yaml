# For a GPU: on two cores, each run takes about a quarter of an hour.
task: squad
train_size: 4000
calibration_size: 0
base: {epochs: 2, learning_rate: 0.001, rank: 8, alpha: 16, dropout: 0, weight_decay: 0}
levers:
  - {epochs: 1}
  - {epochs: 4}
  - {learning_rate: 0.0004}
  - {learning_rate: 0.002}
  - {first_block: 6}
  - {dropout: 0.2}
  - {rank: 32, alpha: 64}
  - {first_block: 3}
  - {rank: 2, alpha: 4}
  - {target_modules: [c_attn, attn.c_proj]}
  - {weight_decay: 1.0}
  - {read_context_once: false}
