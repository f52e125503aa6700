"""MILTS (Jin et al. 2024): teacher-student tile training, then a transformer and an MLP for each slide."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
