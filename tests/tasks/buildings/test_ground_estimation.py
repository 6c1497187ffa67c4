import numpy as np
import pytest

from dem_jax.tasks.buildings.ndsm import ground
from dem_jax.tasks.buildings.ndsm.plateaus import find_wide_roofs


def test_ground_estimate_follows_hill_under_buildings():
    y, x = np.indices((100, 100)) * ground.CELL_SIZE_M
    land = 600 + 0.2 * x + 8 * np.sin(y / 150)
    roofs = 10 * ((y % 80 < 30) & (x % 100 < 40) & (x > 50) & (y > 50))
    surface = np.where((x > 350) & (y > 350), np.nan, land + roofs)
    assert np.nanmean(np.abs(ground.estimate_ground(surface) - land)) < 0.5


def test_ground_estimate_is_level_beside_forest():
    surface = np.zeros((25, 25))
    surface[:, 6:17] = 15
    assert np.abs(ground.estimate_ground(surface)).mean() < 1


@pytest.mark.parametrize(("width", "length", "angle"), [(150, 150, 0), (150, 700, 0.7), (280, 300, 0.2)])
def test_ground_estimate_excludes_wide_roof(width, length, angle):
    y, x = np.indices((150, 150)) * ground.CELL_SIZE_M - 300
    across = abs(x * np.cos(angle) + y * np.sin(angle))
    along = abs(y * np.cos(angle) - x * np.sin(angle))
    land = 600 + 0.05 * x + 2 * np.sin(y / 150)
    vents = 2 * ((y % 40 < 8) & (x % 40 < 8))
    roof = (across < width / 2) & (along < length / 2)
    surface = land + roof * (9 - 0.02 * across + vents)
    assert np.abs(ground.estimate_ground(surface) - land)[roof].mean() < 0.4


def test_wide_roof_detection_ignores_hill():
    distance = np.hypot(*np.indices((150, 150)) - 75) * ground.CELL_SIZE_M
    assert not find_wide_roofs(30 * np.exp(-((distance / 90) ** 2))).any()
