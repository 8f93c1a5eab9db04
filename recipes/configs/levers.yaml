# For a GPU: on two cores, each run takes about an hour.
task: squad
train_size: 4000
calibration_size: 0
base: {epochs: 3, learning_rate: 0.001, rank: 8, alpha: 16, dropout: 0, weight_decay: 0}
levers:
  - {epochs: 1}
  - {epochs: 2}
  - {epochs: 5}
  - {rank: 2, alpha: 4}
  - {rank: 32, alpha: 64}
  - {target_modules: [c_attn, attn.c_proj]}
  - {dropout: 0.2}
  - {weight_decay: 1.0}
  - {read_context_once: false}
  - {learning_rate: 0.0003}
  - {learning_rate: 0.002}
