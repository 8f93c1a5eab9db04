"""Ensembles over HTTP."""
