"""The same as `dem-jax train`."""

import sys

from dem_jax.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
