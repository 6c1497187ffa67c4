"""The config keys that both tasks share. Their docstrings generate docs/reference/config-keys.md."""

from dem_jax.config.network import NetworkConfig
from dem_jax.config.parsing import parse_config
from dem_jax.config.schema import Card, Config, DataConfig, Stage, TrainingConfig
from dem_jax.config.values import OBJECT, Section

__all__ = [
    "OBJECT",
    "Card",
    "Config",
    "DataConfig",
    "NetworkConfig",
    "Section",
    "Stage",
    "TrainingConfig",
    "parse_config",
]
