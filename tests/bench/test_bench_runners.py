"""The runners' accelerator paths and the FLOP count, as far as a CPU can run them."""

import contextlib
import dataclasses
from unittest import mock

import flax.linen as nn
import numpy as np
import pytest
from bench_helpers import compile_runner, run_first_step

from dem_jax.bench import jax_runner
from dem_jax.bench.cost import compute_workload_cost
from dem_jax.bench.pairs import BUILT_IN_PAIRS, create_user_pair
from dem_jax.models import DSRFB, Compact, UNet
from dem_jax.models.adapter import NetworkAdapter

torch = pytest.importorskip("torch")

SMALL_NETWORKS = {
    "dsrfb": NetworkAdapter(DSRFB(8, 4, 2), 1),
    "compact": NetworkAdapter(Compact(features=8, units=2), 1),
    "unet": NetworkAdapter(UNet((8, 24)), 5),
}


def create_built_in_workloads(name, train):
    pair = dataclasses.replace(BUILT_IN_PAIRS[name], network=SMALL_NETWORKS[name])
    return pair.create_workloads(train, "float32", 2, (30, 35) if name == "compact" else (15, 18), True)[0]


def create_linear_workloads(train):
    pair = create_user_pair(nn.Sequential([nn.Dense(2)]), torch.nn.Conv2d(3, 2, 1), 3)
    return pair.create_workloads(train, "float32", 2, (4, 4), True)[0]


def test_training_flop_count_matches_torch():
    from torch.utils.flop_counter import FlopCounterMode

    workloads = create_built_in_workloads("dsrfb", train=True)
    with FlopCounterMode(display=False) as counter:
        run_first_step(workloads["torch"], "torch-eager")
    cost = compute_workload_cost(workloads["jax"])
    assert cost.flop_count == counter.get_total_flops()
    assert cost.parameter_count == sum(parameter.numel() for parameter in workloads["torch"].network.parameters())


def test_jax_runner_scans_several_steps_per_call(monkeypatch):
    monkeypatch.setattr(jax_runner, "choose_steps_per_call", lambda *_: 3)
    workloads = create_linear_workloads(train=True)
    runner = compile_runner(workloads["jax"], "jax")
    np.testing.assert_allclose(runner.run_first_step(), run_first_step(workloads["torch"], "torch-eager"), rtol=1e-4)
    runner.run_calls(2)
    assert runner._state.step == 3 * runner.steps_per_call == 9


def test_jax_thread_count_follows_xla_settings(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "3")
    assert jax_runner.get_thread_count() == 3
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false")
    assert jax_runner.get_thread_count() == 1


def test_graph_capture_warms_up_on_the_capture_stream(monkeypatch):
    from dem_jax.bench.torch_runner import capture_cuda_graph

    monkeypatch.setattr(torch.cuda, "Stream", mock.create_autospec(torch.cuda.Stream))
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.create_autospec(torch.cuda.CUDAGraph))
    active_contexts = []
    step_contexts = []

    @contextlib.contextmanager
    def enter_context(stream, graph=None):
        active_contexts.append((stream, graph))
        yield
        active_contexts.pop()

    monkeypatch.setattr(torch.cuda, "stream", enter_context)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: enter_context(stream, graph))
    replay = capture_cuda_graph(lambda: step_contexts.extend(active_contexts))
    stream = torch.cuda.Stream.return_value
    graph = torch.cuda.CUDAGraph.return_value
    assert step_contexts == [(stream, None)] * 3 + [(stream, graph)]
    assert replay is graph.replay


@pytest.mark.parametrize("name", SMALL_NETWORKS)
def test_built_in_step_has_no_operation_that_breaks_capture(name):
    from torch.utils._python_dispatch import TorchDispatchMode

    operations = set()

    class OperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    runner = compile_runner(create_built_in_workloads(name, train=True)["torch"], "torch-graph")
    runner.run_first_step()
    with OperationRecorder():
        runner.run_calls(1)
    assert {"convolution_backward", "_fused_adam_"} <= operations
    # On CUDA, these read a result on the host or copy a new tensor from it.
    assert operations.isdisjoint({"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from Inductor's imports
@pytest.mark.parametrize("train", [True, False])
def test_autotune_runner_matches_eager(train):
    twins = []
    results = []
    for name, call_count in [("torch-eager", 3), ("torch-autotune", 2)]:  # compiling takes one more step
        workload = create_linear_workloads(train)["torch"]
        runner = compile_runner(workload, name)
        results.append(runner.run_first_step())
        with torch.compiler.set_stance("fail_on_recompile"):
            runner.run_calls(call_count)
        twins.append(workload.network)
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(twins[0].weight, twins[1].weight, rtol=0, atol=1e-6, check_stride=False)
