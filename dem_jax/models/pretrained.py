"""Fetches DINOv2's published weights, which are too large to ship."""

import functools
import hashlib

import safetensors.numpy

from dem_jax._internal import hub
from dem_jax.errors import ModelError
from dem_jax.models.adapter import Variables
from dem_jax.models.encoders import dinov2

REPOSITORY = "facebook/dinov2-small"
REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"


@functools.cache
def load_dinov2_variables() -> Variables:
    """Return the pretrained variables of `DINOv2`. The first call on a machine downloads them."""
    path = hub.download_weights(REPOSITORY, REVISION)
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != SHA256:
        raise ModelError(f"{path.resolve()} is not the published {REPOSITORY}; delete it to download it again")
    return dinov2.convert_torch_weights(safetensors.numpy.load(content))
