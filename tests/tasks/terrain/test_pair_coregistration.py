import numpy as np
import pytest
from dataset_builders import write_tile
from helpers import generate_dem

import dem_jax
from dem_jax.errors import InputError
from dem_jax.tasks.terrain.coregistration import OFFSET_NAMES, estimate_shift

FINE = generate_dem((192, 192), grain=10)
COARSE = FINE.reshape(48, 4, 48, 4).mean((1, 3))


def evaluate_pair(directory, coarse, east=0, north=0, **options):
    write_tile(directory / "fine/a.tif", values=FINE, cell_size=2)
    write_tile(directory / "coarse/a.tif", east, -north, coarse, cell_size=8)
    return dem_jax.evaluate([], directory, predictions={"input": directory / "coarse"}, **options)["rows"]


def test_known_shift_and_bias_are_removed_and_reported(tmp_path):
    cubic_row, file_row = evaluate_pair(tmp_path / "shifted", COARSE + 40, east=5, north=-11, coregister=True)
    assert [cubic_row[name] for name in OFFSET_NAMES] == pytest.approx([5, -11, 40], abs=0.05)
    assert file_row["rmse"] == pytest.approx(evaluate_pair(tmp_path / "aligned", COARSE)[0]["rmse"], rel=0.1)


def test_unit_mismatch_is_still_refused(tmp_path):
    with pytest.raises(InputError, match="units differ"):
        evaluate_pair(tmp_path, COARSE / 0.3048, coregister=True)


def test_data_without_pairs_is_refused(tmp_path):
    write_tile(tmp_path / "a.tif")
    with pytest.raises(InputError, match="requires real pairs"):
        dem_jax.evaluate([], tmp_path, predictions={"truth": tmp_path}, coregister=True)


def test_plane_has_no_shift():
    plane = np.add.outer(np.arange(64.0), np.arange(64.0))
    assert estimate_shift(plane + 7, plane, (4, 4)) == pytest.approx([0, 0], abs=1e-3)
