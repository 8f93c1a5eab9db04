"""One learner for each kind of modality."""
