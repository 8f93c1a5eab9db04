task: squad
preset: fast
train_size: 1900
calibration_size: 400
epochs: 1
