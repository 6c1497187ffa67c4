"""Counts the FLOPs and estimates the memory of a step from its jaxpr, without running it."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.extend

from dem_jax import ops
from dem_jax.bench.workload import Workload
from dem_jax.models.adapter import NetworkAdapter, get_cpu_device
from dem_jax.training.objective import Objective

# Training holds the forward products' operands, which are a third of all, and about half as much again.
_TRAINING_MEMORY_FRACTION = 0.5
# Inference holds a few layers at a time, so its memory is a multiple of the largest product's operands.
_INFERENCE_MEMORY_FACTOR = 8


class StepCost(NamedTuple):
    """The cost of one step, which is the same for every runner.

    Attributes:
        flop_count: Twice the multiply-adds of the matrix products and the direct convolutions.
        parameter_count: The number of trainable values.
        memory_bytes: A rough estimate of eager execution's peak, which only schedules the runners.
    """

    flop_count: int
    parameter_count: int
    memory_bytes: float


def _iterate_products(jaxpr: Any, repeat_count: int = 1) -> Iterator[tuple[Any, int]]:
    """Yield each matrix product and convolution, with the number of times that the enclosing scans run it."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield equation, repeat_count
        inner_count = repeat_count * (equation.params["length"] if equation.primitive.name == "scan" else 1)
        inner_jaxprs = list(jax.extend.core.jaxprs_in_params(equation.params))
        # Only one branch of a conditional runs.
        for inner_jaxpr in inner_jaxprs[-1:] if equation.primitive.name == "cond" else inner_jaxprs:
            yield from _iterate_products(inner_jaxpr, inner_count)


def _count_product_flops(equation: Any) -> int:
    left, right = (variable.aval for variable in equation.invars)
    output_size = equation.outvars[0].aval.size
    dimensions = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        (contracted_axes, _), _ = dimensions
        return 2 * output_size * math.prod(left.shape[axis] for axis in contracted_axes)
    window_size = right.size // right.shape[dimensions.rhs_spec[0]]
    # The zeros that input dilation inserts, as in a transposed convolution, need no arithmetic.
    return 2 * output_size * window_size // math.prod(equation.params["lhs_dilation"])


def _count_operand_bytes(equation: Any) -> int:
    arrays = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    return sum(array.size * array.dtype.itemsize for array in arrays)


def compute_step_cost(
    network: NetworkAdapter, variables: Any, batch: Any, loss: Callable[..., Any] | None, frozen: Any = None
) -> StepCost:
    """Return the cost of a training step with `loss(outputs, batch)`, or of inference if `loss` is None."""

    def compute_loss(params: Any, variables: Any, batch: Any, frozen: Any) -> jax.Array:
        assert loss
        objective = Objective(network, loss)
        return objective.compute_training_loss(variables | {"params": params}, batch, jax.random.key(0), frozen)[0]

    params = variables.get("params", {})
    with jax.default_device(get_cpu_device()), ops.use_kernels("stock"):
        if loss:
            traced = jax.make_jaxpr(jax.grad(compute_loss))(params, variables, batch, frozen)
        else:
            traced = jax.make_jaxpr(network.apply)(variables, batch["input"])
    products = list(_iterate_products(traced.jaxpr))
    flop_count = sum(count * _count_product_flops(equation) for equation, count in products)
    memory_bytes: float
    if loss:
        total_bytes = sum(count * _count_operand_bytes(equation) for equation, count in products)
        memory_bytes = _TRAINING_MEMORY_FRACTION * total_bytes
    else:
        largest_bytes = max((_count_operand_bytes(equation) for equation, _ in products), default=0)
        memory_bytes = _INFERENCE_MEMORY_FACTOR * largest_bytes
    return StepCost(flop_count, sum(leaf.size for leaf in jax.tree.leaves(params)), memory_bytes)


def compute_workload_cost(workload: Workload) -> StepCost:
    """Return the cost of one step of a JAX `workload`."""
    module, variables = workload.network
    network = NetworkAdapter(module, workload.batch["input"].shape[-1])
    return compute_step_cost(network, variables, workload.batch, workload.loss)
