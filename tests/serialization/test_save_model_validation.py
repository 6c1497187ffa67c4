import jax
import numpy as np
import pytest

import dem_jax
from dem_jax.errors import ModelError


@pytest.mark.parametrize(
    ("convert_variables", "half"),
    [
        (lambda variables: variables["model"], False),
        (lambda variables: {"model": variables["model"]["params"]}, False),
        (lambda variables: jax.tree.map(lambda array: array[None], variables), False),
        (lambda variables: jax.tree.map(lambda array: array * np.nan, variables), False),
        (lambda variables: jax.tree.map(lambda array: array + 1e5, variables), True),
    ],
    ids=["no role", "no collection", "other shapes", "NaN", "float16 overflow"],
)
def test_unusable_variables_are_rejected(tmp_path, convert_variables, half):
    model = dem_jax.load_model("terrain")
    path = tmp_path / "model.safetensors"
    with pytest.raises(ModelError):
        dem_jax.save_model(dem_jax.Model(model.config, convert_variables(model.variables)), path, half)
    assert not path.exists()
