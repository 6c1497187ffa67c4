"""`convert`: imports the DSRFB authors' checkpoint, and exports to ONNX and PyTorch."""

from pathlib import Path

from dem_jax._internal.atomic_write import open_output_transaction
from dem_jax._internal.files import StrPath, expand_path
from dem_jax._internal.imports import import_extra
from dem_jax.errors import InputError
from dem_jax.serialization.model_file import Model, list_model_files, load_model, save_model

# For each output suffix: the libraries that it needs, and the extra that installs them.
_EXPORT_REQUIREMENTS = {".onnx": (["torch", "onnxscript"], "onnx"), ".pt": (["torch"], "bench")}


def _import_checkpoint(source: Path, dst: StrPath, overwrite: bool) -> None:
    if expand_path(dst).suffix.lower() != ".safetensors":
        raise InputError(f"{dst}: a checkpoint becomes a model file, so the name must end in .safetensors")
    import_extra("torch", "bench")
    from dem_jax.interop.dsrfb_checkpoint import read_checkpoint

    with open_output_transaction([source], overwrite=overwrite) as transaction:
        temporary_path = transaction.reserve_file(dst)
        save_model(read_checkpoint(source), temporary_path)


def _export_model(source: StrPath | Model, dst: StrPath, overwrite: bool) -> None:
    suffix = expand_path(dst).suffix.lower()
    if suffix not in _EXPORT_REQUIREMENTS:
        raise InputError(f"{dst}: a model becomes a .onnx or a .pt file")
    model = load_model(source)
    for role in model.config.get_channel_counts():
        network = getattr(model.config, role)
        if not network.is_builtin:
            raise InputError(f"only built-in networks can be converted, and {network.name} is your own")
    libraries, extra = _EXPORT_REQUIREMENTS[suffix]
    for library in libraries:
        import_extra(library, extra)
    from dem_jax.interop import export

    write_model = export.export_onnx if suffix == ".onnx" else export.export_torch
    with open_output_transaction(list_model_files(source), overwrite=overwrite) as transaction:
        write_model(model, transaction.reserve_file(dst))


def convert(src: StrPath | Model, dst: StrPath, *, overwrite: bool = False) -> Path:
    """Convert weights, and return the path written. docs/convert.md describes each format.

    Args:
        src: The DSRFB authors' `.pth` checkpoint; or a shipped name, a model file, a run directory or a loaded model.
        dst: For the checkpoint, a `.safetensors` model file. For a model, a `.onnx` or a `.pt` file.
        overwrite: Replace `dst`.
    """
    if not isinstance(src, Model) and expand_path(src).suffix.lower() in (".pth", ".pt"):
        _import_checkpoint(expand_path(src), dst, overwrite)
    else:
        _export_model(src, dst, overwrite)
    return expand_path(dst)
