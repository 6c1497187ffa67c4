import pytest

from dem_jax.api.config_loading import list_shipped_configs, load_config
from dem_jax.errors import ConfigError

VALID_YAML = "task: terrain\nmodel: {name: dsrfb}\ntrain:\n  learning_rate: 0.0001\ncard: {description: été}\n"


@pytest.mark.parametrize("name", list_shipped_configs())
def test_shipped_configs_load_by_name(name):
    assert load_config(name) == load_config(list_shipped_configs()[name])


@pytest.mark.parametrize(
    "content",
    [
        VALID_YAML.replace("0.0001", "1e-4").encode(),
        VALID_YAML.encode("utf-8-sig"),
        VALID_YAML.replace("\n", "\r\n").encode(),
        VALID_YAML.encode("utf-16"),
    ],
)
def test_load_config_accepts_common_encodings(tmp_path, monkeypatch, content):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "clean.yaml").write_text(VALID_YAML, "utf-8")
    (tmp_path / "mon réglage.yaml").write_bytes(content)
    assert load_config("~/mon réglage.yaml") == load_config(tmp_path / "clean.yaml")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.lerning_rate=1", "train.lerning_rate: unknown key"),
        ("train.batch=many", "train.batch"),
        ("train.batch=0", "train.batch"),
        ("model.featuers=8", "model.featuers: unknown key"),
        ("model.units=x", "model.units"),
        ("model.units=1", "units"),
        ("model.name=layers", "no network named"),
        ("model={name: unet}", "not a terrain network"),
        ("model.features=100000", "features must be from 1 to 16,384"),
        ("model={name: dsrfb, features: 9000}", "parameters"),
        ("train.batch=1000000", "train.batch"),
        ("data.crop=8000", "data.crop² may be at most"),
        ("loss=l3", "l1, relative or module:name"),
        ("task=roads", "task"),
        ("train.batch", "KEY=VALUE"),
        ("task.x=1", "no such key"),
    ],
)
def test_invalid_setting_error_names_key(run_failing_command, tmp_path, setting, message):
    assert message in run_failing_command(
        "train", "dsrfb_small", "--data", tmp_path, "--workdir", tmp_path / "w", "--set", setting
    )
    assert not (tmp_path / "w").exists()


@pytest.mark.parametrize(
    "content", [b"", b"- a", b"task: [", VALID_YAML.encode("latin-1"), (VALID_YAML + "train: {}").encode()]
)
def test_invalid_config_error_names_file(tmp_path, content):
    (tmp_path / "invalid.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=r"invalid\.yaml"):
        load_config(tmp_path / "invalid.yaml")


ALIAS_EXPANSION_YAML = "a0: &a0 {x: 1, y: 2}\n" + "".join(
    f"a{i}: &a{i} {{<<: [{', '.join([f'*a{i - 1}'] * 9)}]}}\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_YAML + "x: " + "[" * 1500 + "]" * 1500, "nested"),
        (VALID_YAML + "x: &x [*x]", "nested"),
        (VALID_YAML + ALIAS_EXPANSION_YAML, "10,000 values"),
        (VALID_YAML + "#" * 100_000, "100,000 bytes"),
    ],
    ids=["deep", "circular", "aliases", "long"],
)
def test_load_config_rejects_oversized_yaml(tmp_path, content, message):
    (tmp_path / "a.yaml").write_text(content, "utf-8")
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "a.yaml")


def test_load_config_accepts_dict_and_config():
    loaded = load_config("potsdam")
    raw = loaded.model_dump(mode="json")
    assert load_config(loaded) == load_config(raw) == loaded
    assert load_config(raw, ["train.batch=2"]).train.batch == 2
    assert raw["train"]["batch"] == 6
