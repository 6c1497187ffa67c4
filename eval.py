"""The same as `dem-jax eval`."""

import sys

from dem_jax.cli.main import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
