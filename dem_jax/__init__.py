"""Elevation super-resolution and building footprints, in JAX and Flax.

Names load on first use, so that `dem-jax --help` and `import dem_jax` do not wait for JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
