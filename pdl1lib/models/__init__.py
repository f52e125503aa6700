"""Encoders, tile and bag models, their training loops, inference and storage."""
