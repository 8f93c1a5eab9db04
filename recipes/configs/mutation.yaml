# 100 steps of five of the 25 prompts.
task: mutation
calibration_size: 120
epochs: 20
batch_size: 5
keep_best_epoch: false  # the calibration prompts are mutated, so their loss is no guide
