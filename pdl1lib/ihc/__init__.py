"""Immunohistochemistry: stain separation, registration to H&E, and agreement with the H&E prediction."""

from pdl1lib.ihc.correlation import Correlation, average_correlations, compute_regression_band, correlate, match_areas
from pdl1lib.ihc.patches import StainMap, map_stains, measure_patches
from pdl1lib.ihc.registration import Quality, Registration, RegistrationError, register
from pdl1lib.slides.stains import compute_eosin_fraction, estimate_background_color, render_stain_image, separate_stains

__all__ = [
    "Correlation",
    "Quality",
    "Registration",
    "RegistrationError",
    "StainMap",
    "average_correlations",
    "compute_eosin_fraction",
    "compute_regression_band",
    "correlate",
    "estimate_background_color",
    "map_stains",
    "match_areas",
    "measure_patches",
    "register",
    "render_stain_image",
    "separate_stains",
]
