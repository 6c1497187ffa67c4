from dem_jax.cli.main import run

run()
