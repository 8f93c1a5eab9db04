"""The paper's experiments, and the speed benchmark."""
