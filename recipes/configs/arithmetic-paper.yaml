# All the data, for a GPU.
task: arithmetic
calibration_size: 2000
epochs: 2
batch_size: 32
pass_tokens: 16384
