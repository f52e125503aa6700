"""Fitting, cross-validating and comparing methods, with thresholds and calibration that see no test patient."""
