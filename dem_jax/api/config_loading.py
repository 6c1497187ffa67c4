"""Loads a config that the user gives. Unlike a model file, such a config may import code."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, nodes

from dem_jax._internal.files import StrPath, expand_path
from dem_jax._internal.imports import import_object
from dem_jax.config import OBJECT, Config, NetworkConfig, parse_config
from dem_jax.config.network import convert_to_linen, find_imported_object
from dem_jax.config.values import MAX_CONFIG_BYTES, REFERENCE, check_size, create_depth_error
from dem_jax.errors import ConfigError, InputError
from dem_jax.serialization.model_file import read_model

ConfigSource = StrPath | Mapping[str, Any] | Config


def list_shipped_configs() -> dict[str, Path]:
    """Return the shipped configs, which are inside the package once installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    directory = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def _list_child_nodes(node: nodes.Node | None) -> Iterable[nodes.Node]:
    if isinstance(node, nodes.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, nodes.SequenceNode) else ()


def parse_yaml(text: bytes | str, origin: object) -> Any:
    if len(text) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{origin}: a config may have at most {MAX_CONFIG_BYTES:,} bytes")
    try:
        check_size(YAML(typ="safe").compose(text), origin, _list_child_nodes)  # before any alias is expanded
        return YAML(typ="safe").load(text)
    except ConfigError:
        raise
    except RecursionError:
        raise create_depth_error(origin) from None
    except (YAMLError, ValueError) as error:
        raise ConfigError(f"{origin}: not valid YAML: {str(error).partition('To suppress')[0]}") from None


def _read_config_file(source: StrPath) -> Any:
    path = expand_path(source)
    if not path.is_file():
        named = list_shipped_configs()
        name = str(source).removesuffix(".yaml")
        if name not in named:
            raise ConfigError(f"{source}: no such file, and not a shipped config ({', '.join(named)})")
        path = named[name]
    with path.open("rb") as file:
        return parse_yaml(file.read(MAX_CONFIG_BYTES + 1), source)


def _dump_set_keys(config: Config) -> dict[str, Any]:
    """Return the keys that were set. A user's network stays an object, since it may have no name."""
    networks = {role: getattr(config, role) for role in config.get_channel_counts() if role in config.model_fields_set}
    return config.model_dump(mode="json", exclude_unset=True) | {
        role: n for role, n in networks.items() if not n.is_builtin
    }


def _apply_setting(raw: Any, setting: str) -> None:
    key, equals, value = setting.partition("=")
    if not equals:
        raise ConfigError(f"setting {setting}: write KEY=VALUE, such as train.batch=8")
    *sections, last = key.split(".")
    parsed = parse_yaml(value, f"setting {key}")
    try:
        for name in sections:
            raw = raw[int(name)] if isinstance(raw, list) else raw.setdefault(name, {})
        raw[int(last) if isinstance(raw, list) else last] = parsed
    except (AttributeError, IndexError, TypeError, ValueError):
        raise ConfigError(f"setting {setting}: the config has no such key") from None


def _inherit_from_init(raw: dict[str, Any]) -> dict[str, Any]:
    """Without a `model` key, the model that `train.init` names supplies its layers and how it is fed."""
    init = raw["train"].get("init") if isinstance(raw.get("train"), dict) else None
    if "model" in raw or not isinstance(init, str):
        return raw
    start = read_model(init, raw.get("task")).config
    inherited = start.model_dump(exclude=start.OWN_KEYS)
    if start.loss == OBJECT or REFERENCE.fullmatch(start.loss):
        del inherited["loss"]  # which would let a model file import code
    data = inherited["data"] | raw["data"] if isinstance(raw.get("data"), dict) else raw.get("data", inherited["data"])
    return inherited | raw | {"data": data}


def _import_networks(raw: dict[str, Any], origin: object) -> None:
    for key, section in raw.items():
        if isinstance(section, dict) and REFERENCE.fullmatch(name := str(section.get("name"))):
            try:
                find_imported_object(name) or import_object(name)
            except InputError as error:
                raise ConfigError(f"{origin}: {key}.name: {error}") from error
            raw[key] = NetworkConfig.model_validate(section).build_module()  # to record its defaults too


def load_config(source: ConfigSource, settings: Sequence[str] = (), *, model: Any = None) -> Config:
    """Load and check a config.

    Args:
        source: The name of a shipped config, a YAML file, a dict, or a loaded config.
        settings: Changes to it, such as `"train.batch=8"`.
        model: A network to use in place of its `model` key.
    """
    origin: Any = "the config" if isinstance(source, Config | Mapping) else source
    if isinstance(source, Config):
        raw = _dump_set_keys(source)
    elif isinstance(source, Mapping):
        check_size(source, origin)
        raw = copy.deepcopy(dict(source))
    else:
        raw = _read_config_file(source)
    if not isinstance(raw, dict):
        raise ConfigError(f"{origin}: a config is a mapping of keys, such as `task: terrain`")
    for setting in settings:
        _apply_setting(raw, setting)
    model = None if model is None else convert_to_linen(model)
    if model is not None and "model" in raw:
        raw["model"] = model
    _import_networks(raw, origin)
    return parse_config(_inherit_from_init(raw) | ({} if model is None else {"model": model}), origin)
