# Sized to end within 40 minutes on two cores.
task: squad
train_size: 1900
calibration_size: 400
epochs: 1
learning_rate: 0.0025
