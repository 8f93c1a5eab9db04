# Sized to end within 40 minutes on two cores.
task: arithmetic
train_size: 1900
calibration_size: 400
epochs: 1
