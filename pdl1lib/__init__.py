"""PD-L1 from H&E and IHC pathology slides. For research, not for diagnosis."""

import os
from pathlib import Path

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # torch is imported when first needed

# Read when torch loads. With OpenMP's long default spin, one other busy process slows training thirtyfold.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
if Path("/sys/kernel/mm/transparent_hugepage").is_dir():  # page faults otherwise slow training on a CPU
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
