"""Metrics on labelled rows, and the HTML report."""
