import sys
from pathlib import Path

import pytest

from dem_jax._internal.imports import import_module, import_object
from dem_jax.errors import InputError


def test_import_searches_working_directory(run_failing_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own_network.py").write_text("class Net:\n    scale = 4")
    Path("own_fault.py").write_text("raise RuntimeError('two\\nlines')")
    before = list(sys.path)
    assert import_object("own_network:Net.scale") == import_module("own_network").Net.scale == 4
    for reference in ("own_network", "own_network:Other", "own_missing:Net"):
        with pytest.raises(InputError, match=reference.partition(":")[0]):
            import_object(reference)
    for command in ("upscale a b", "footprints a b", "eval a b", "train a --data b --workdir c"):
        error = run_failing_command(*command.split(), "--import", "own_network", "--import", "own_fault")
        assert error == "dem-jax: cannot import own_fault: RuntimeError: two lines\n"
    assert sys.path == before
