"""Simulated Sentinel-2 scenes with labels. They resemble farmland, but contain no observed data."""

import numpy as np
from scipy import ndimage

CLASSES = {1: "water", 2: "forest", 3: "cropland", 4: "bare soil", 5: "town"}
CRS, WEST, NORTH, PIXEL_SIZE = "EPSG:32633", 400_000, 5_300_000, 10
# Reflectance x 10,000 in the ten default bands, B02 to B12.
_WATER = np.array([420, 520, 340, 290, 190, 170, 140, 120, 70, 50])
_FOREST = np.array([260, 470, 270, 720, 2150, 2700, 2850, 2950, 1350, 600])
_CROP = np.array([380, 760, 420, 1150, 3300, 4150, 4300, 4450, 1950, 950])
_SOIL = np.array([900, 1250, 1650, 1900, 2150, 2350, 2450, 2600, 3400, 2850])
_ROOF = np.array([1450, 1600, 1950, 2050, 2150, 2250, 2300, 2350, 2700, 2500])
_ASPHALT = np.array([950, 1050, 1120, 1200, 1280, 1350, 1380, 1420, 1650, 1550])
_COARSE_BAND_INDICES = [3, 4, 5, 7, 8, 9]


def simulate_scene(seed: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return uint16 values (10, size, size), and uint8 codes of `CLASSES` (size, size)."""
    rng = np.random.default_rng(seed)

    def draw_noise(sigma: float) -> np.ndarray:
        """Return Gaussian-filtered noise with a standard deviation of 1. `sigma` is in pixels."""
        spectrum = ndimage.fourier_gaussian(np.fft.fft2(rng.normal(size=(size, size))), sigma)
        field = np.fft.ifft2(spectrum).real
        return (field - field.mean()) / field.std()

    def fill_class(mask: np.ndarray, spectrum: np.ndarray, code: int, brightness: np.ndarray | float = 1.0) -> None:
        image[mask] = (spectrum * np.broadcast_to(brightness, mask.shape)[..., None])[mask]
        labels[mask] = code

    angle = rng.uniform(0, np.pi / 2)
    rows, columns = np.mgrid[:size, :size]
    along = rows * np.cos(angle) + columns * np.sin(angle) + 3 * draw_noise(40)
    across = columns * np.cos(angle) - rows * np.sin(angle) + 3 * draw_noise(40) + size

    # Fields are strips of uneven width, each divided at a different interval.
    strip = np.searchsorted(np.cumsum(rng.uniform(14, 44, size)), along)
    lengths, shifts = rng.uniform(24, 70, size + 1), rng.uniform(0, 70, size + 1)
    field = (strip * 97 + ((across + shifts[strip]) // lengths[strip]).astype(int)) % 4096
    greenness = np.where(rng.random(4096) < 0.62, rng.uniform(0.6, 1, 4096), rng.uniform(0, 0.2, 4096))[field]
    cover = np.clip(greenness + 0.04 * draw_noise(4), 0, 1)[..., None]
    image = (cover * _CROP + (1 - cover) * _SOIL) * rng.uniform(0.8, 1.15, 4096)[field][..., None]
    labels = np.where(greenness > 0.4, 3, 4).astype(np.uint8)

    forest = draw_noise(26) + 0.12 * draw_noise(3) > 0.8
    fill_class(forest, _FOREST, 2, 1 + 0.1 * draw_noise(0.8) + 0.07 * draw_noise(9))
    town = draw_noise(20) + 0.15 * draw_noise(4) > 1.3
    fill_class(town, 0.6 * _ASPHALT + 0.4 * _CROP, 5)
    fill_class(town & (draw_noise(0.9) > -0.1), _ROOF, 5, np.clip(1 + 0.25 * draw_noise(1.2), 0.4, None))
    fill_class(town & ((along % 13 < 1.3) | (across % 17 < 1.3)), _ASPHALT, 5)
    fill_class((along % 190 < 1.8) | (across % 230 < 1.8), _ASPHALT, 5)
    river_field = draw_noise(55)
    river = np.abs(river_field) < 4 * np.hypot(*np.gradient(river_field))
    fill_class(river | (draw_noise(22) + 0.08 * draw_noise(4) > 1.8), _WATER, 1, 1 + 0.1 * draw_noise(15))

    bands = image.transpose(2, 0, 1) * rng.uniform(0.92, 1.08)
    for band in range(len(bands)):
        bands[band] = ndimage.gaussian_filter(bands[band], 1.0 if band in _COARSE_BAND_INDICES else 0.5)
    haze = rng.uniform(0, 150) * np.geomspace(1, 0.05, len(bands))[:, None, None]
    return np.clip(bands + haze + rng.normal(0, 15, bands.shape), 1, None).astype(np.uint16), labels
