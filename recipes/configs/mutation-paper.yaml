# There are only 25 prompts, so this trains longer and calibrates on more.
task: mutation
calibration_size: 1000
epochs: 40
batch_size: 5
keep_best_epoch: false
