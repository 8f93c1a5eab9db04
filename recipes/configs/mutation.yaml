# 60 steps of five of the 25 prompts.
task: mutation
calibration_size: 150
epochs: 12
batch_size: 5
