# 100 steps of five of the 25 prompts.
task: mutation
calibration_size: 120
epochs: 20
batch_size: 5
