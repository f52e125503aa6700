"""How much haematoxylin, eosin and DAB each pixel holds, by Ruifrok and Johnston's colour deconvolution."""

import numpy as np
from skimage.color import hdx_from_rgb, hed_from_rgb

STAINED_DENSITY = 0.15  # length of the RGB optical-density vector; background stays below it
FULL_SCALE_DENSITY = 0.4  # drawn at full brightness in the stain image
LEAST_EOSIN_PART = 0.1  # of a pixel's density, for it to count as pink
HUE_MARGIN = 0.03  # between components of a unit optical-density vector
BLACK_LEVEL = 40


def compute_optical_density(pixels: np.ndarray, background_color: np.ndarray | float = 255) -> np.ndarray:
    """Decadic density, float32 (..., 3), of uint8 RGB (..., 3) against `background_color`."""
    return np.log10(np.asarray(background_color, np.float32) / np.maximum(pixels, 1).astype(np.float32))


def estimate_background_color(pixels: np.ndarray) -> np.ndarray:
    """The RGB (3,) of background in a uint8 overview (..., 3) that shows some."""
    colours = pixels.reshape(-1, 3)
    scanned = colours[colours.min(axis=1) < 255]  # scanners and readers fill what they skipped with white
    if len(scanned):
        brightness = scanned.min(axis=1)
        background_color = np.median(scanned[brightness >= np.quantile(brightness, 0.9)], axis=0)
        if background_color.min() >= 180:
            return background_color
    return np.full(3, 255.0)


def separate_stains(pixels: np.ndarray, background_color: np.ndarray | float = 255) -> tuple[np.ndarray, np.ndarray]:
    """The optical densities of haematoxylin and of DAB, each float32 (...), in uint8 IHC pixels (..., 3)."""
    stains = np.maximum(compute_optical_density(pixels, background_color) @ _normalize_unmixing_matrix(hdx_from_rgb), 0)
    return stains[..., 0], stains[..., 1]


def render_stain_image(pixels: np.ndarray, background_color: np.ndarray | float = 255) -> np.ndarray:
    """IHC pixels redrawn on black with DAB as green and haematoxylin as blue, uint8 (..., 3)."""
    haematoxylin, dab = separate_stains(pixels, background_color)
    channels = np.stack([np.zeros_like(dab), dab, haematoxylin], axis=-1)
    return (255 * np.minimum(channels / FULL_SCALE_DENSITY, 1)).astype(np.uint8)


def compute_eosin_fraction(pixels: np.ndarray) -> float:
    """The fraction of stained pixels that are pink or purple: high on H&E, near 0 on any DAB IHC."""
    eosin = (
        _compute_stain_vectors(compute_optical_density(pixels.reshape(-1, 3)))
        @ _normalize_unmixing_matrix(hed_from_rgb)[:, 1]
    )
    return _compute_fraction(eosin > LEAST_EOSIN_PART)


def measure_colors(pixels: np.ndarray) -> dict[str, float]:
    """Statistics of uint8 RGB (..., 3) that separate brightfield H&E and DAB IHC from other images."""
    colors = pixels.reshape(-1, 3)
    density = compute_optical_density(colors)
    red, green, blue = _compute_stain_vectors(density).T
    is_green = green < np.minimum(red, blue) - HUE_MARGIN
    return {
        "chroma": float(np.quantile(np.ptp(colors, axis=1), 0.99)),
        "background_density": float(np.quantile(np.linalg.norm(density, axis=1), 0.1)),
        "black_fraction": _compute_fraction(colors.max(axis=1) < BLACK_LEVEL),
        # Fractions of the stained pixels. Haematoxylin and eosin both absorb less blue light than green.
        "blue_fraction": _compute_fraction(red > blue + HUE_MARGIN),
        "green_fraction": _compute_fraction(is_green),
        "non_he_fraction": _compute_fraction(is_green | (blue > green)),
    }


def _compute_stain_vectors(density: np.ndarray) -> np.ndarray:
    """The unit vectors of those optical densities (n, 3) that are stained. Grey is dust or background."""
    length = np.linalg.norm(density, axis=1)
    stained = (length > STAINED_DENSITY) & (np.ptp(density, axis=1) > length / 6)
    return density[stained] / length[stained, None]


def _compute_fraction(mask: np.ndarray) -> float:
    return float(mask.mean()) if mask.size else 0.0


def _normalize_unmixing_matrix(matrix: np.ndarray) -> np.ndarray:
    """scikit-image's matrix for stain vectors of unit length, so that amounts are optical densities."""
    return (matrix * np.linalg.norm(np.linalg.inv(matrix), axis=1)).astype(np.float32)
