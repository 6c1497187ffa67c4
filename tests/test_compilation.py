import os
import subprocess
import sys

import pytest

PROGRAM = """
import jax, dem_jax
dem_jax.compilation.use_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(jax.numpy.sin)(1.0)
"""


@pytest.mark.slow
def test_damaged_cache_entry_is_replaced_silently(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONWARNINGS"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": "", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
    (entry,) = tmp_path.glob("**/jit_sin-*-cache")
    os.truncate(entry, 10)
    assert subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True).stderr == b""
    assert entry.stat().st_size > 10
