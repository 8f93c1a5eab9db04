# All the data, for a GPU.
task: squad
calibration_size: 2000
epochs: 2
batch_size: 32
pass_tokens: 16384
window_tokens: 65536
