"""Weight transfer into twins that use `torch.nn.MultiheadAttention`. The transfer itself compares the outputs."""

import flax.linen as nn
import pytest
from flax import nnx

from dem_jax.bench.pairs import create_user_pair
from dem_jax.errors import InputError

torch = pytest.importorskip("torch")

WIDTH = 8


class LinenBlock(nn.Module):
    """Every projection has the same shape, so only their order can match them."""

    dropout_rate: float = 0.0
    context_width: int = WIDTH

    @nn.compact
    def __call__(self, image, train):
        tokens = image.reshape(len(image), -1, WIDTH)
        attention = nn.MultiHeadDotProductAttention(2, dropout_rate=self.dropout_rate, deterministic=not train)
        return nn.Dense(WIDTH)(attention(tokens, tokens[..., : self.context_width])).reshape(image.shape)


class NNXBlock(nnx.Module):
    def __init__(self, rngs, dropout_rate=0.0):
        self.mixer = nnx.MultiHeadAttention(2, WIDTH, dropout_rate=dropout_rate, decode=False, rngs=rngs)
        self.dense = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, image):
        return self.dense(self.mixer(image.reshape(len(image), -1, WIDTH))).reshape(image.shape)


class TorchBlock(torch.nn.Module):
    def __init__(self, head_count=2, batch_first=True, **options):
        super().__init__()
        self.head = torch.nn.Linear(WIDTH, WIDTH)
        self.attention = torch.nn.MultiheadAttention(WIDTH, head_count, batch_first=batch_first, **options)

    def forward(self, image):
        axes = (0, 2, 1) if self.attention.batch_first else (2, 0, 1)
        tokens = image.flatten(2).permute(axes)
        context = tokens[..., : self.attention.kdim]
        output = self.head(self.attention(tokens, context, context, need_weights=False)[0])
        return output.movedim((0, 1, 2), axes).reshape(image.shape)


def create_workloads(flax_network, twin):
    return create_user_pair(flax_network, twin, WIDTH).create_workloads(True, "float32", 2, (2, 3), True)


@pytest.mark.parametrize(
    ("flax_network", "options"),
    [
        (LinenBlock(), {}),
        (LinenBlock(), {"batch_first": False}),
        (LinenBlock(context_width=4), {"kdim": 4, "vdim": 4}),
        (NNXBlock, {}),
    ],
    ids=["packed", "sequence_first", "unpacked", "nnx"],
)
def test_attention_twin_is_accepted(flax_network, options):
    _, is_comparable = create_workloads(flax_network, TorchBlock(**options))
    assert is_comparable


def test_attention_dropout_disables_result_comparison():
    for flax_network in (LinenBlock(0.25), NNXBlock(nnx.Rngs(0), 0.25)):
        _, is_comparable = create_workloads(flax_network, TorchBlock(dropout=0.25))
        assert not is_comparable


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_count": 4}, r"at Flax's MultiHeadDotProductAttention_0 \(PyTorch's attention\), whose outputs differ"),
        ({"bias": False}, r"nothing matches Flax's MultiHeadDotProductAttention_0.query.bias"),
        ({"dropout": 0.1}, "differ in their dropout"),
    ],
)
def test_attention_mismatch_is_reported(options, message):
    with pytest.raises(InputError, match=message):
        create_workloads(LinenBlock(), TorchBlock(**options))
