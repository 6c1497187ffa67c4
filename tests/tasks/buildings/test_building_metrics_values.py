import numpy as np
import pytest
import shapely

from dem_jax.tasks.buildings import metrics


def test_one_shifted_and_one_missed_building():
    target = np.zeros((20, 40), int)
    target[5:15, 5:15] = 1
    target[5:15, 25:35] = 2
    predicted = np.roll(target == 1, 1, axis=1).astype(int)
    polygons = np.array([shapely.box(0, 0, 1, 1)])
    statistics = metrics.compute_footprint_statistics(predicted, target, np.ones(target.shape, bool), polygons)
    values = {name: draws[0] for name, draws in metrics.compute_footprint_metrics(statistics[None]).items()}
    expected = {"iou": 9000 / 210, "f1": 60, "precision": 90, "recall": 45, "accuracy": 85, "vertices": 4}
    assert values == pytest.approx(expected | {"building_f1": 200 / 3, "boundary_f1": 200 / 3})
