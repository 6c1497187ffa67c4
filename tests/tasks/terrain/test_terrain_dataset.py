import numpy as np
import pytest
from helpers import generate_dem, write_raster

import dem_jax
from dem_jax.errors import InputError
from dem_jax.tasks.terrain.dataset import read_text_grid
from dem_jax.tasks.terrain.layout import find_examples


@pytest.mark.parametrize(
    "text", ["1,2.5\n3,4\n", "\ufeff1,2.5\r\n3,4\r\n", "1, 2.5,\n3, 4,\n\n", '"1","2.5"\n"3","4e0"']
)
def test_text_grid_accepts_common_csv_dialects(tmp_path, text):
    (tmp_path / "a_2m.dem").write_bytes(text.encode())
    np.testing.assert_array_equal(read_text_grid(tmp_path / "a_2m.dem").values, [[1, 2.5], [3, 4]])


@pytest.mark.parametrize("text", ["1;2,5\n3;4,5\n", "1,2\n3\n", "", "x,y\n1,2\n", "#N/A,2\n3,4\n"])
def test_text_grid_rejects_malformed_content(tmp_path, text):
    (tmp_path / "a_2m.dem").write_text(text)
    with pytest.raises(InputError, match=r"a_2m\.dem"):
        read_text_grid(tmp_path / "a_2m.dem")


def test_bicubic_baseline_scores_coarse_text_grid(tmp_path, dsrfb_run):
    target = generate_dem((40, 40))
    np.savetxt(tmp_path / "monte_magro_2m.dem", target, delimiter=",")
    with pytest.raises(InputError, match="partner"):
        find_examples(tmp_path)
    np.savetxt(tmp_path / "monte_magro_15m.dem", target + 2, delimiter=",")
    rows = {row["method"]: row for row in dem_jax.evaluate(dsrfb_run, tmp_path)["rows"]}
    assert list(rows) == ["bicubic", "dsrfb", "dsrfo", "ensemble", "model"]
    assert rows["bicubic"]["region"] == "monte_magro"
    assert rows["bicubic"]["rmse"] == pytest.approx(2, abs=1e-3)
    assert rows["bicubic"]["psnr"] == pytest.approx(20 * np.log10(np.ptp(target) / 2), abs=0.01)
    assert next(iter(dem_jax.dataset("dsrfb_paper", tmp_path, settings=["data.crop=16"])))[
        "cubic_error"
    ] == pytest.approx(4, abs=0.01)


def test_small_raster_has_validation_strip(tmp_path):
    write_raster(tmp_path / "a.tif", generate_dem((96, 96)), 2)
    assert all(batch["valid"].any() for batch in dem_jax.dataset("dsrfb_small", tmp_path, "val"))
