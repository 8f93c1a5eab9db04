"""Texts as vectors, for the classifier and the regressor. Members share all but the top blocks."""
