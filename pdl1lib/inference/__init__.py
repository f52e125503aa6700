"""Fitted models, their predictions, and the registry of method names."""
