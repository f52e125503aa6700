"""A slide's microns per pixel: taken from the user or the file, and never guessed."""

from pathlib import Path

from pdl1lib.errors import SlideError
from pdl1lib.slides.source import Pyramid

GIVEN_RANGE = 0.01, 1000.0
SCANNER_RANGE = 0.1, 2.1
MPP_AT_1X = 10.0
HEADER_SLACK = 4.1  # headers misname the objective by a factor of two; a wrong unit is off by ten
FIX = "Give the true microns per pixel in the manifest's `mpp` column, or with `--mpp`."


def resolve_mpp(path: Path, source: Pyramid, given: float | None) -> float:
    if given is not None:
        if not GIVEN_RANGE[0] <= given <= GIVEN_RANGE[1]:
            raise SlideError(f"{given:g} µm/px, given for {path.name}, is no microscope's scale. {FIX}")
        return float(given)

    power = source.objective_power
    if source.stated_mpp is None:
        if power is None or not SCANNER_RANGE[0] <= MPP_AT_1X / power <= GIVEN_RANGE[1]:
            raise SlideError(f"{path.name} does not state its scale (microns per pixel). {FIX}")
        return MPP_AT_1X / power

    across, down = source.stated_mpp
    mpp = (across + down) / 2
    if power and not 1 / HEADER_SLACK <= mpp * power / MPP_AT_1X <= HEADER_SLACK:
        raise SlideError(f"{path.name} states {mpp:.4g} µm/px, which is implausible at its {power:g}x. {FIX}")
    if not power and not SCANNER_RANGE[0] <= mpp <= SCANNER_RANGE[1]:
        raise SlideError(f"{path.name} states {mpp:.4g} µm/px, which is implausible for a scanner. {FIX}")
    if abs(across - down) > 0.02 * mpp:
        raise SlideError(f"{path.name} states pixels of {across:.4g} by {down:.4g} µm, not square ones. {FIX}")
    return mpp
