"""Downloads published weights from Hugging Face."""

from pathlib import Path

from dem_jax.errors import ModelError


def download_weights(repository: str, revision: str | None = None) -> Path:
    """Download the repository's `model.safetensors` to the Hugging Face cache, and return its path."""
    try:
        import huggingface_hub
    except ImportError:
        raise ModelError(
            f"this needs {repository}; to download it, install the extra `pretrained`, as in "
            "pip install '.[pretrained]' in a clone"
        ) from None
    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors", revision=revision))
    except Exception as error:  # the client passes on those of its HTTP library too
        raise ModelError(
            f"cannot download {repository} from huggingface.co ({type(error).__name__}); run this once online, "
            "or set HF_HOME to a copy of the Hugging Face cache from a machine that did"
        ) from error
