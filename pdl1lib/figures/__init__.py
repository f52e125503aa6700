"""Data in, matplotlib Figure out, in one style. Nothing here computes a result."""
