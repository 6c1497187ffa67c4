import os

import jax
import networks
import numpy as np
import pytest

import dem_jax
from dem_jax.errors import InputError

torch = pytest.importorskip("torch")
F = torch.nn.functional


def create_reference_state(m=3, groups=3):
    """Return a random state dict with the layer names and shapes of the DSRFB authors' checkpoint."""
    layers = {"conv_in": (4 * m, 1, 3), "feat_in": (m, 4 * m, 1), "out": (m, m, 3), "conv_out": (1, m, 3)}
    layers |= {
        "block.compress_in": (m, 2 * m, 1),
        "block.compress_out": (m, groups * m, 1),
        "interpolate_conv": (1, 1, 3),
    }
    for direction in ("up", "down"):
        layers |= {f"block.{direction}Blocks.{i}": (m, m, 3) for i in range(groups)}
        layers |= {f"block.{direction}tranBlocks.{i}": (m, (i + 2) * m, 1) for i in range(groups - 1)}
    torch.manual_seed(0)
    state = {}
    for name, (outputs, inputs, size) in layers.items():
        weight = torch.randn(outputs, inputs, size, size) / size / inputs**0.5
        state |= {f"{name}.0.weight": weight, f"{name}.0.bias": torch.randn(outputs)}
        state |= {} if name == "conv_out" else {f"{name}.1.weight": torch.rand(1)}
    return state


def predict_reference(state, heights, groups=3):
    def apply_layer(name, *inputs):
        y = F.conv2d(torch.cat(inputs, 1), state[f"{name}.0.weight"], state[f"{name}.0.bias"], padding="same")
        return y if name == "conv_out" else F.prelu(y, state[f"{name}.1.weight"])

    hidden = first = apply_layer("feat_in", apply_layer("conv_in", heights))
    for _ in range(4):
        low = [apply_layer("block.compress_in", first, hidden)]
        high = []
        for i in range(groups):
            for direction, inputs, outputs in ("up", low, high), ("down", high, low):
                outputs.append(
                    apply_layer(
                        f"block.{direction}Blocks.{i}",
                        apply_layer(f"block.{direction}tranBlocks.{i - 1}", *inputs) if i else inputs[0],
                    )
                )
        hidden = apply_layer("block.compress_out", *low[1:])
    return heights + apply_layer("conv_out", apply_layer("out", hidden))


@pytest.mark.parametrize("zipped", [True, False])
def test_imported_checkpoint_matches_reference(run_command, tmp_path, zipped):
    state = create_reference_state()
    records = {"psnr": [np.float64(60)], "loss": np.ones(2), "epoch": 3}
    saved = {"state_dict": {f"module.{key}": x for key, x in state.items()}, "records": records}
    torch.save(saved, tmp_path / "best_ckp.pth", _use_new_zipfile_serialization=zipped)
    assert run_command("convert", tmp_path / "best_ckp.pth", tmp_path / "a.safetensors")[0] == 0
    model = dem_jax.load_model(tmp_path / "a.safetensors")
    heights = torch.randn(1, 1, 9, 11)
    actual = jax.jit(model.config.get_network().apply)(model.variables["model"], heights.movedim(1, -1).numpy())[-1]
    np.testing.assert_allclose(actual[..., 0], predict_reference(state, heights)[:, 0], atol=1e-4)


@pytest.mark.parametrize("zipped", [True, False])
def test_invalid_checkpoint_is_rejected_without_executing_code(run_failing_command, tmp_path, zipped):
    class SideEffectOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    cases = {
        "nothing in it was run": {"state_dict": create_reference_state(), "records": SideEffectOnUnpickle()},
        "not a checkpoint of the DSRFB": {"weight": torch.ones(2)},
        "out.0.bias must hold": create_reference_state() | {"out.0.bias": torch.ones(7)},
        "no parameter for norm.weight": create_reference_state() | {"norm.weight": torch.ones(7)},
    }
    for message, saved in cases.items():
        path = tmp_path / "a.pth"
        torch.save(saved, path, _use_new_zipfile_serialization=zipped)
        assert message in run_failing_command("convert", path, tmp_path / "a.safetensors")
    path.write_bytes(path.read_bytes()[:999])
    assert "damaged" in run_failing_command("convert", path, tmp_path / "a.safetensors")
    assert ".onnx or a .pt" in run_failing_command("convert", "terrain", tmp_path / "a.h5")
    assert list(tmp_path.iterdir()) == [path]


def create_untrained_model(name, *settings, **options):
    config = dem_jax.load_config(name, settings, **options)
    rng = np.random.default_rng(0)
    return dem_jax.Model(
        config,
        {role: config.get_network(role).create_random_variables(16, rng) for role in config.get_channel_counts()},
    )


def test_convert_rejects_custom_network(tmp_path):
    with pytest.raises(InputError, match="your own"):
        dem_jax.convert(create_untrained_model("dsrfb_small", model=networks.Stock()), tmp_path / "a.pt")
