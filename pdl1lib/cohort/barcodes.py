"""TCGA barcodes, from a patient's to an aliquot's or a slide's, written with dashes or dots."""

import re
from functools import lru_cache
from typing import NamedTuple

_BARCODE = re.compile(
    r"TCGA-([A-Z0-9]{2})-([A-Z0-9]{4})(?![A-Z0-9])(?:-(\d\d)[A-Z]?(?![A-Z0-9])(?:-\w\w-(DX|[TBM]S))?)?"
)
_SEPARATORS = str.maketrans(dict.fromkeys("._ ‐‑–—−", "-"))


class Barcode(NamedTuple):
    patient: str  # TCGA-AA-3524
    site: str  # AA, the tissue source site
    sample_type: int | None  # 1 primary tumour, 6 metastasis, 11 normal tissue
    preparation: str  # "frozen" or "ffpe" for a slide, else ""

    @property
    def is_normal(self) -> bool:
        return self.sample_type is not None and self.sample_type >= 10


@lru_cache(maxsize=2**17)
def parse_barcode(text: str) -> Barcode | None:
    """The barcode that `text` starts with, if any."""
    match = _BARCODE.match(text.strip().upper().translate(_SEPARATORS))
    if match is None:
        return None
    site, participant, sample_type, section = match.groups()
    preparation = "" if section is None else "ffpe" if section == "DX" else "frozen"
    return Barcode(f"TCGA-{site}-{participant}", site, int(sample_type) if sample_type else None, preparation)


def get_patient_id(identifier: str) -> str:
    """The patient's part of a TCGA barcode. Any other id is returned as it is."""
    barcode = parse_barcode(identifier)
    return barcode.patient if barcode else identifier
