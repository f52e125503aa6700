"""A simulated study, with known ground truth."""

from pydantic import Field

from pdl1lib.params.base import ConfigSection, Fraction, InputPath


class Simulation(ConfigSection):
    patients: int = Field(100, ge=0, le=5000)
    """Patients with H&E slides and expression."""
    tiles: int = Field(40, ge=4, le=1000)
    """Typical tissue area of an H&E slide, in tiles of 128 µm."""
    share_40x: Fraction = 0.2
    """Fraction of H&E slides scanned at 40x. The rest are at 20x."""
    tissue_classes: InputPath | None = None
    """Build H&E slides as mosaics of the real tiles in this directory's TUM, NORM, STR and LYM."""
    external_patients: int = Field(0, ge=0, le=5000)
    """Patients of an external cohort, from a site with a stain of its own."""
    ihc_pairs: int = Field(0, ge=0, le=500)
    """Further patients, each with an H&E section and the IHC section next to it."""
    pair_tiles: int = Field(300, ge=30, le=2000)
    """Tissue area of those sections, in tiles of 128 µm."""
    independent_ihc: bool = False
    """Give the paired IHC a pattern that is independent of the H&E, as a negative control."""
    tps_annotated: int = Field(0, ge=0, le=5000)
    """IHC slides with region annotations, to train and validate the TPS networks."""
    tps_scored: int = Field(0, ge=0, le=5000)
    """Held-out IHC slides, whose TPS is counted from their cells."""
    tps_patches: int = Field(200, ge=30, le=8000)
    """Tissue area of those IHC slides, in patches of 64 µm."""
    seed: int = Field(0, ge=0)
    """The same seed gives the same study."""
