"""A regressor beside its controls."""
