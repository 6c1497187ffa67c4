import csv

import numpy as np
import pytest

from dem_jax.evaluation.comparison import Comparison
from dem_jax.evaluation.table_files import TABLE_FORMATTERS
from dem_jax.evaluation.tables import TableOptions, create_summary_tables


def create_rows(seed_values, region_noise=(0,)):
    """Return a row for each model, with "a" as the baseline. `region_noise` is added to every seed's RMSE draws."""
    entry_names = {model: [f"{model}/{value}" for value in values] for model, values in seed_values.items()}
    entry_metrics = {
        (f"{model}/{value}", "model"): {"rmse": value + np.array(region_noise), "psnr": np.array([50.0 - value])}
        for model, values in seed_values.items()
        for value in values
    }
    comparison = Comparison(entry_names, dict.fromkeys(seed_values, 1234), "a", {}, ())
    labels = {"sampling": "area", "region": "pooled"}
    return comparison.create_rows(labels, entry_metrics, lambda method, keys: ("a", method), {})


ROWS = create_rows({"a": [4, 5, 6], "b_1": [2]})


def test_row_holds_the_mean_and_the_sample_deviation():
    assert [ROWS[0][key] for key in ("rmse", "rmse_std", "seed_count")] == pytest.approx([5, 1, 3])


def test_difference_interval_draws_both_models_seeds_independently():
    rows = create_rows({"a": range(25), "b": range(25)})
    expected_width = 2 * 1.96 * np.sqrt(2 * np.var(range(25)) / 25)
    assert rows[1]["rmse_diff_high"] - rows[1]["rmse_diff_low"] == pytest.approx(expected_width, rel=0.1)
    assert (rows[0]["rmse_diff_low"], rows[0]["rmse_diff_high"]) == (0, 0)


def test_interval_combines_seeds_and_regions():
    region_noise = np.random.default_rng(0).normal(0, 2, 1001)
    row = create_rows({"a": range(25)}, region_noise)[0]
    expected_width = 2 * 1.96 * np.sqrt(np.var(range(25)) / 25 + 2**2)
    assert row["rmse_high"] - row["rmse_low"] == pytest.approx(expected_width, rel=0.1)


def test_latex_table_has_deviations_and_the_best_in_bold():
    lines = TABLE_FORMATTERS[".tex"](ROWS).splitlines()
    assert lines[lines.index(r"\toprule") + 1 : lines.index(r"\bottomrule")] == [
        r"Model & RMSE m & PSNR dB \\",
        r"\midrule",
        r"a & $5.000{\pm}1.000$ & $45.0{\pm}1.0$ \\",
        r"b\_1 & $\mathbf{2.000}$ & $\mathbf{48.0}$ \\",
    ]


@pytest.mark.parametrize(("columns", "has_psnr"), [((), False), (("rmse", "psnr"), True)])
def test_latex_table_drops_only_default_columns_to_fit(columns, has_psnr):
    text = TABLE_FORMATTERS[".tex"](create_rows({"a": [4, 5, 6], "runs/long-name": [2]}), TableOptions(columns, "a"))
    assert "$-3.000~[-4.000, -2.000]$" in text
    assert ("PSNR" in text) == has_psnr


def test_columns_select_and_order_the_metrics():
    options = TableOptions(["parameter_count", "psnr"])
    table = create_summary_tables(ROWS, options)[0]
    assert table.headings[3:] == ["parameters", "PSNR dB", "over the baseline"]
    assert table.cells[0][3:5] == ["1,234", "45.0 ± 1.0 (44.0 to 46.0)"]
    keys = next(csv.reader(TABLE_FORMATTERS[".csv"](ROWS, options).splitlines()))
    assert keys[4:7] == ["parameter_count", "psnr", "psnr_low"]
    assert "rmse" not in keys
