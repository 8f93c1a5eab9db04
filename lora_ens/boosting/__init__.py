"""Uncertainty-aware boosting across modalities (Sarawgi et al. 2021)."""
