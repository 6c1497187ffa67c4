"""The PyTorch runners, from eager execution to `max-autotune` inside a whole-step CUDA graph."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._inductor.config

from dem_jax.bench.workload import LEARNING_RATE, TORCH_COMPILE_RUNNERS, BenchmarkRunner, Workload

_GRAPH_RUNNERS = ("torch-graph", "torch-autotune")
_GRAPH_WARM_UP_STEPS = 3
# Inductor's own CUDA graphs would cover the forward pass, the backward pass and the optimizer separately.
_AUTOTUNE_MODE = "max-autotune-no-cudagraphs"


def capture_cuda_graph(run_step: Callable[[], object]) -> Callable[[], object]:
    """Record the kernels of `run_step` in a CUDA graph, and return the function that replays them.

    `run_step` must not synchronize with the host, and must not keep its autograd graph alive.
    """
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    # The allocator caches blocks for each stream, so the side stream cannot reuse those of earlier steps.
    torch.cuda.empty_cache()
    # Workspaces are created lazily for each stream, which is not allowed during capture.
    with torch.cuda.stream(stream):
        for _ in range(_GRAPH_WARM_UP_STEPS):
            run_step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        run_step()
    return graph.replay


class _TorchRunner:
    """A `BenchmarkRunner`. Every runner but "torch-eager" uses the channels-last format."""

    steps_per_call = 1
    get_thread_count = staticmethod(torch.get_num_threads)

    def __init__(self, workload: Workload, name: str) -> None:
        self._workload = workload
        self._name = name
        self._is_training = bool(workload.loss)
        self._has_cuda = torch.cuda.is_available()
        self._uses_graph = self._has_cuda and name in _GRAPH_RUNNERS
        self._device_type = "cuda" if self._has_cuda else "cpu"
        self.device = torch.cuda.get_device_name() if self._has_cuda else "cpu"
        torch.backends.cuda.matmul.allow_tf32 = workload.allow_tf32
        torch.backends.cudnn.allow_tf32 = workload.allow_tf32
        torch.backends.cudnn.benchmark = True  # XLA autotunes its convolutions too

        memory_format = torch.contiguous_format if name == "torch-eager" else torch.channels_last
        self._twin = workload.network.to(self._device_type, memory_format=memory_format).train(self._is_training)
        self._batch = {
            key: torch.tensor(x, device=self._device_type).permute(0, 3, 1, 2).clone(memory_format=memory_format)
            for key, x in workload.batch.items()
        }
        self._run_forward: Callable[..., torch.Tensor] = self._compute_result
        if name in TORCH_COMPILE_RUNNERS:
            mode = _AUTOTUNE_MODE if name == "torch-autotune" else None
            self._run_forward = torch.compile(self._compute_result, mode=mode, dynamic=False)
        if self._is_training:
            self._create_optimizer()
        self._dispatch_step: Callable[[], object] = self._run_step
        self._first_result: np.ndarray | None = None

    def _create_optimizer(self) -> None:
        """Use the fused Adam, except in "torch-eager" and in "torch-autotune", where Inductor fuses the update."""
        is_fused = self._name not in ("torch-eager", "torch-autotune")
        parameters = self._twin.parameters()
        self._optimizer = torch.optim.Adam(
            parameters, LEARNING_RATE, fused=is_fused or None, capturable=self._uses_graph
        )
        self._update_parameters: Callable[[], object] = self._optimizer.step
        if self._name == "torch-autotune":
            self._update_parameters = torch.compile(self._optimizer.step, dynamic=False)

    def _compute_result(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return the loss for training, and the last time step's output for inference."""
        with torch.autocast(self._device_type, torch.bfloat16, enabled=self._workload.dtype == "bfloat16"):
            output = self._twin(batch["input"]).float()
        if self._workload.loss:
            return self._workload.loss(output, batch)
        return output[-1] if output.ndim == 5 else output

    def _run_step(self) -> torch.Tensor:
        if not self._is_training:
            with torch.inference_mode():
                return self._run_forward(self._batch)
        # Gradients become None, so a captured backward pass overwrites them at each replay and does not accumulate.
        self._optimizer.zero_grad()
        loss = self._run_forward(self._batch)
        loss.backward()
        self._update_parameters()
        return loss.detach()

    def _compute_first_result(self) -> np.ndarray:
        result = self._run_step()
        if not self._is_training:
            return result.movedim(-3, -1).cpu().numpy().ravel()
        gradients = [parameter.grad for parameter in self._twin.parameters() if parameter.grad is not None]
        return np.array([result.item(), torch.nn.utils.get_total_norm(gradients).item()])

    def _synchronize(self) -> None:
        if self._has_cuda:
            torch.cuda.synchronize()

    def compile_step(self) -> None:
        if self._name not in TORCH_COMPILE_RUNNERS:
            return
        # Freezing makes the weights constants, which lets Inductor fold batch normalization and prepack kernels.
        with torch._inductor.config.patch(freezing=self._name == "torch-autotune" and not self._is_training):
            self._first_result = self._compute_first_result()
            if self._name == "torch-autotune":
                self._run_step()  # recompiles the optimizer if creating its state changed a guard
        torch.cuda.empty_cache()

    def run_first_step(self) -> np.ndarray:
        result = self._compute_first_result() if self._first_result is None else self._first_result
        if self._uses_graph:
            self._dispatch_step = capture_cuda_graph(self._run_step)
        return result

    def run_calls(self, call_count: int) -> None:
        for _ in range(call_count):
            self._dispatch_step()
        self._synchronize()

    def write_trace(self, output_directory: Path) -> None:
        with torch.profiler.profile(record_shapes=True) as profile:
            self.run_calls(1)
        profile.export_chrome_trace(str(output_directory / "trace.json"))

    def create_matmul(self, size: int) -> Callable[[], object]:
        matrix = torch.rand(size, size, dtype=getattr(torch, self._workload.dtype), device=self._device_type)

        def run_matmul() -> None:
            torch.mm(matrix, matrix)
            self._synchronize()

        return run_matmul

    def get_peak_device_bytes(self) -> float | None:
        return torch.cuda.max_memory_allocated() if self._has_cuda else None

    def get_precision_flags(self) -> dict[str, Any]:
        return {
            "cuda.matmul.allow_tf32": torch.backends.cuda.matmul.allow_tf32,
            "cudnn.allow_tf32": torch.backends.cudnn.allow_tf32,
            "autocast": self._workload.dtype == "bfloat16",
        }

    def get_versions(self) -> dict[str, str]:
        versions = {"torch": str(torch.__version__)}
        if self._has_cuda:
            versions |= {"torch cuda": str(torch.version.cuda), "torch cudnn": str(torch.backends.cudnn.version())}
        return versions


def create_runner(workload: Workload, name: str) -> BenchmarkRunner:
    """Return the runner `name`, on the first CUDA device if there is one."""
    return _TorchRunner(workload, name)
