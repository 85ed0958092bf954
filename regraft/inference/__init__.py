"""Runs a trained model: generation, label scoring and prediction."""
