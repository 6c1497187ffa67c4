"""One calling convention for every network. docs/networks.md states what a network must do."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from dem_jax import ops
from dem_jax.errors import ModelError
from dem_jax.models.acceleration import accelerated

Variables = dict[str, Any]
type Outputs = Array | Mapping[str, Any]
type Size = int | tuple[int, int]  # the side of a square, or (height, width)

PREDICTION_KEY = "prediction"


def get_prediction(outputs: Outputs) -> Array:
    """Return the array [B, H, W, C] or [T, B, H, W, C] that is a network's result."""
    return outputs[PREDICTION_KEY] if isinstance(outputs, Mapping) else outputs


def get_step_predictions(prediction: Array) -> Array:
    """Return channel 0 of each time step as float32 [T, B, H, W, 1], from [B, H, W, C] or [T, B, H, W, C]."""
    return prediction.reshape(-1, *prediction.shape[-4:])[..., :1].astype(jnp.float32)


def get_cpu_device() -> Any:
    """Return the host's CPU device, or the default device if `JAX_PLATFORMS` excludes the CPU."""
    platforms = jax.config.values["jax_platforms"]
    return jax.local_devices(backend="cpu" if not platforms or "cpu" in platforms else None)[0]


def _create_rngs(key: Array) -> dict[str, Array]:
    """Flax derives every stream that is not listed from "params", so a network may request any name."""
    return {"params": jax.random.fold_in(key, 1), "dropout": key}


def _is_sown(collection: Any) -> bool:
    """`Module.sow` records a tuple that grows with every call, which cannot be carried through training."""
    return any(isinstance(leaf, tuple) for leaf in traverse_util.flatten_dict(collection).values())


def _iterate_primitives(jaxpr: Any) -> Iterator[str]:
    """Yield the name of every primitive that is outside a `custom_vjp`."""
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        if equation.primitive.name != "custom_vjp_call":
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from _iterate_primitives(inner)


@dataclasses.dataclass(frozen=True)
class NetworkAdapter:
    """A `linen.Module` whose input is [B, H, W, channels]. Adapters of equal modules share compiled programs."""

    module: nn.Module
    channels: int

    def __hash__(self) -> int:
        return hash(type(self.module))  # a module with a list field is not hashable

    @property
    def name(self) -> str:
        return self._source_class.__name__

    @property
    def _source_class(self) -> type:
        """The user's class, which an `NNXAdapter` wraps."""
        return getattr(self.module, "source_class", type(self.module))

    def accepts_keyword(self, keyword: str) -> bool:
        """Return whether the module's `__call__` has a parameter named `keyword`."""
        return keyword in inspect.signature(self._source_class.__call__).parameters

    def _select_kwargs(self, image: Array, train: bool, **optional_kwargs: Any) -> dict[str, Any]:
        """Return the keywords that `__call__` accepts. A missing `guide` or `sampling` gets a placeholder."""
        optional_kwargs |= {"train": train, "training": train, "is_training": train, "deterministic": not train}
        if self.accepts_keyword("guide") and "guide" not in optional_kwargs:
            scale = getattr(self.module, "scale", 1)
            optional_kwargs["guide"] = image[..., :1].repeat(scale, 1).repeat(scale, 2).repeat(3, 3)
        if self.accepts_keyword("sampling"):
            optional_kwargs.setdefault("sampling", jnp.zeros(len(image), int))
        kwargs = {name: value for name, value in optional_kwargs.items() if self.accepts_keyword(name)}
        return kwargs if self._source_class is type(self.module) else kwargs | {"train": train}

    def _get_input_shape(self, size: Size) -> tuple[int, ...]:
        return (1, *np.broadcast_to(size, 2).tolist(), self.channels)

    def _init_with_prediction(self, key: Array, size: Size) -> tuple[Array, Variables]:
        image = jnp.zeros(self._get_input_shape(size))
        kwargs = self._select_kwargs(image, False)
        with ops.use_kernels("stock"):
            outputs, variables = self.module.init_with_output({"params": key, "dropout": key}, image, **kwargs)
        prediction = outputs.get(PREDICTION_KEY) if isinstance(outputs, Mapping) else outputs
        if not isinstance(prediction, jax.Array) or prediction.ndim not in (4, 5):
            raise ModelError(
                f"{self.name} must return an array [B,H,W,C] or [T,B,H,W,C], or a dict with such an array under "
                f"{PREDICTION_KEY!r}; got {jax.tree.map(jnp.shape, outputs)}"
            )
        state = {name: collection for name, collection in variables.items() if not _is_sown(collection)}
        return prediction, nn.meta.unbox(state)

    @functools.lru_cache(32)  # noqa: B019 (an adapter holds no weights)
    def infer_shapes(self, size: Size) -> tuple[Any, Variables]:
        """Return the `ShapeDtypeStruct`s of the prediction and of the variables, for one input image of `size`."""
        return jax.eval_shape(lambda: self._init_with_prediction(jax.random.key(0), size))

    def init(self, seed: int, size: Size) -> Variables:
        """Return freshly initialized variables as NumPy arrays."""
        # The rbg generator compiles sooner than threefry, but differs between platforms, so it always runs on the CPU.
        with jax.default_device(get_cpu_device()):
            key = jax.random.key(seed, impl="rbg")
            return jax.device_get(jax.jit(lambda key: self._init_with_prediction(key, size)[1])(key))

    def create_random_variables(self, size: Size, rng: np.random.Generator) -> Variables:
        """Return variables with no zeros, scaled to keep activations near 1."""

        def draw_leaf(path: Any, leaf: Any) -> np.ndarray:
            low, high = (0.8, 1.2) if path[-1].key in ("scale", "var") else (0.05, 0.25)
            if leaf.ndim > 1:
                return rng.normal(0, np.prod(leaf.shape[:-1]) ** -0.5, leaf.shape).astype(leaf.dtype)
            return np.asarray(rng.uniform(low, high, leaf.shape), leaf.dtype)

        return jax.tree.map_with_path(draw_leaf, self.infer_shapes(size)[1])

    def load_frozen_variables(self) -> Variables:
        """Return the collections that the module's `frozen()` supplies, which no model file or checkpoint stores."""
        load = getattr(self.module, "frozen", None)
        return load() if callable(load) else {}

    def apply(self, variables: Variables, image: Array, **optional_kwargs: Any) -> Array:
        """Return the prediction in inference mode."""
        return get_prediction(self.apply_inference(variables, image, **optional_kwargs))

    def apply_inference(self, variables: Variables, image: Array, **optional_kwargs: Any) -> Outputs:
        """Return all the outputs in inference mode. Random streams have a constant key."""
        kwargs = self._select_kwargs(image, False, **optional_kwargs)
        return accelerated(self.module).apply(variables, image, rngs=_create_rngs(jax.random.key(0)), **kwargs)  # type: ignore[return-value]

    def apply_training(
        self, variables: Variables, image: Array, key: Array, frozen: Variables | None = None, **optional_kwargs: Any
    ) -> tuple[Outputs, Variables]:
        """Return all the outputs in training mode, and the updated collections of `variables` other than "params"."""
        mutable = [name for name in variables if name != "params"]
        kwargs = self._select_kwargs(image, True, **optional_kwargs)
        outputs, collections = accelerated(self.module).apply(
            variables | (frozen or {}), image, rngs=_create_rngs(key), mutable=mutable, **kwargs
        )
        return outputs, dict(collections)

    def supports_cpu_microbatches(self, size: Size) -> bool:
        """Return whether a loop over microbatches leaves the gradient unchanged, and on a CPU is no slower.

        Batch statistics and random masks depend on the split, and XLA:CPU's own convolution has a slow gradient
        inside a loop.
        """
        variables = self.infer_shapes(size)[1]
        if list(variables) != ["params"]:
            return False
        image = jax.ShapeDtypeStruct(self._get_input_shape(size), jnp.float32)
        axis_name = getattr(self.module, "axis_name", None)
        axis_env = [(axis_name, 1)] if axis_name else None
        with ops.use_kernels("cpu"):
            traced = jax.make_jaxpr(self.apply_training, axis_env=axis_env)(variables, image, jax.random.key(0))
        return {"conv_general_dilated", "random_bits"}.isdisjoint(_iterate_primitives(traced.jaxpr))
