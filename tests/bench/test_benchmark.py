import dataclasses
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from bench_helpers import run_first_step
from helpers import ROOT, TINY_DSRFB

import dem_jax
from dem_jax.bench.experiments import list_experiment_specs, select_runners
from dem_jax.bench.pairs import BUILT_IN_PAIRS, create_user_pair
from dem_jax.bench.timing import check_agreement
from dem_jax.bench.worker import FirstStep
from dem_jax.errors import DemJaxError, InputError
from dem_jax.models import DSRFB, UNet
from dem_jax.models.adapter import NetworkAdapter
from dem_jax.tasks.terrain.losses import compute_summed_l1_loss


@pytest.fixture
def torch():
    return pytest.importorskip("torch")  # CI sets DEM_JAX_NO_SKIPS, which turns a skip into a failure


@pytest.fixture
def pair(torch):
    import twin_pair

    return twin_pair


def test_dsrfb_twin_matches_outputs_and_gradients(torch):
    from dem_jax.interop import twins
    from dem_jax.interop.twins import losses

    module = DSRFB(features=8, units=4, steps=2)
    problems, _ = dataclasses.replace(BUILT_IN_PAIRS["dsrfb"], network=NetworkAdapter(module, 1)).create_workloads(
        True, "float32", 1, (13, 18), with_twin=True
    )
    arrays = problems["jax"].batch
    twin = problems["torch"].network

    def compute_loss(variables):
        outputs = module.apply(variables, jax.numpy.asarray(arrays["input"]))
        return compute_summed_l1_loss(outputs, arrays) / arrays["valid"].sum(), outputs

    grads, outputs = jax.jit(jax.grad(compute_loss, has_aux=True))(problems["jax"].network[1])
    batch = {key: torch.tensor(x).permute(0, 3, 1, 2) for key, x in arrays.items()}
    expected = twin(batch["input"])
    losses.summed_l1(expected, batch).backward()

    np.testing.assert_allclose(outputs, expected.detach().movedim(2, -1), atol=1e-4)
    flax_grads = twins.convert_to_state_dict(twin, jax.device_get(grads))
    for name, parameter in twin.named_parameters():
        assert (flax_grads[name] - parameter.grad).norm() <= 5e-3 * parameter.grad.norm() + 1e-7, name


def assert_runners_agree(problems):
    expected = run_first_step(problems["torch"], "torch-tuned")
    np.testing.assert_allclose(run_first_step(problems["jax"], "jax"), expected, rtol=2e-3, atol=2e-4)


def test_compact_twin_matches_in_training(torch):
    module = BUILT_IN_PAIRS["compact"].network.module.clone(features=8, units=2)
    smaller = dataclasses.replace(BUILT_IN_PAIRS["compact"], network=NetworkAdapter(module, 1))
    assert_runners_agree(smaller.create_workloads(True, "float32", 2, (30, 35), True)[0])


@pytest.mark.slow
def test_unet_twin_matches_in_training(torch):
    smaller = dataclasses.replace(BUILT_IN_PAIRS["unet"], network=NetworkAdapter(UNet((8, 24)), 5))
    assert_runners_agree(smaller.create_workloads(True, "float32", 2, (15, 18), True)[0])


@pytest.mark.parametrize("train", [True, False])
def test_custom_pair_shares_weights_without_modifying_twin(pair, train):
    twin = pair.Twin()
    before = twin.head.weight.clone()
    problems, comparable = create_user_pair(pair.Net(), twin, 3).create_workloads(train, "float32", 2, (12, 16), True)
    assert comparable
    assert twin.head.weight.equal(before)
    assert_runners_agree(problems)


def test_weight_transfer_reports_first_divergent_layer(pair, torch):
    def create_workloads(twin, rate=0.0):
        return create_user_pair(pair.Net(rate), twin, 3).create_workloads(True, "float32", 2, (12, 16), True)

    for twin, message in [
        (pair.Twin(pool=torch.nn.AvgPool2d), r"between Flax's BatchNorm_0 \(PyTorch's stem.1\) and Flax's middle"),
        (pair.Twin(padding="reflect"), r"at Flax's middle \(PyTorch's middle\), whose outputs differ by"),
        (pair.Twin(bias=True), r"nothing matches PyTorch's stem.0.bias \[8\]"),
        (pair.Twin(0.5), "dropout"),
        (torch.nn.Conv2d(1, 2, 1), "3 channels"),
    ]:
        with pytest.raises(DemJaxError, match=message):
            create_workloads(twin)
    assert create_workloads(pair.Twin(0.5), 0.5)[1] is False  # not comparable, because the dropout masks differ


def test_check_agreement_rejects_different_losses():
    first_results = {name: FirstStep(np.array([loss, 1]), "cpu") for name, loss in [("a", 1), ("b", 1.01)]}
    with pytest.raises(DemJaxError, match="disagree"):
        check_agreement(
            first_results, BUILT_IN_PAIRS["compact"].create_workloads(True, "float32", 1, (8, 8), False)[0]["jax"]
        )


@pytest.mark.slow
def test_bench_sweep_writes_table_json_chart_and_traces(pair, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests")
    options = "--flax twin_pair:Net --channels 3 --no-tf32 --threads 1 --case own-infer --runner jax-plain --rounds 1"
    outputs = ["--json", tmp_path / "b.json", "--chart", tmp_path / "b.png", "--profile", tmp_path / "traces"]
    status, table, error = run_command("bench", *options.split(), "--size", 8, 16, "--size", 16, 16, *outputs)
    assert status == 0, error
    result = json.loads((tmp_path / "b.json").read_text())
    assert [row["input"] for row in result["rows"]] == ["2×8×16", "2×16×16"]
    assert {"case", "runner", "dtype", "seconds", "compile_seconds", "peak_mb"} <= set(result["rows"][0])
    assert result["rows"][0]["thread_count"] == 1
    assert result["rows"][0]["precision_flags"] == {"jax_default_matmul_precision": "float32"}
    assert result["rows"][0]["rounds"][0]["step_count"] >= 1
    assert "own-infer" in table
    assert result["device"] in table
    assert result["versions"]["jax"] == jax.__version__
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(tmp_path.glob("traces/*/jax-plain/**/perfetto_trace.json.gz"))) == 2


@pytest.mark.slow
def test_benchmark_script_needs_no_main_guard(pair, tmp_path):
    options = "cases=['own-train'], size=(8, 8), rounds=1, profile='p', runners=['jax,torch-eager']"
    call = f"benchmark(flax=Net(), torch=Twin(), channels=3, {options})"
    lines = [
        (ROOT / "tests/twin_pair.py").read_text(),
        "import dem_jax",
        f"print(*(row['runner'] for row in dem_jax.{call}['rows']))",
    ]
    (tmp_path / "script.py").write_text("\n".join(lines))
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "jax torch-eager\n"
    assert "aten::conv2d" in next(tmp_path.glob("p/*/torch-eager/trace.json")).read_text()


def test_bench_rejects_invalid_options(run_failing_command):
    assert "dsrfb-train" in run_failing_command("bench", "--case", "dsrfb", "--runner", "jax")
    assert "height and a width" in run_failing_command("bench", "--size", 96)
    assert "at most" in run_failing_command("bench", "--size", 100_000, 100_000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"threads": 0}, "threads must be positive; got 0"),
        ({"threads": 10**6, "runners": ["jax"]}, "threads may be at most"),
        ({"config": "terrain"}, "got config but no data"),
        ({"steps": 5}, "got steps but no config"),
        ({"config": "terrain", "data": ".", "size": (8, 8)}, "cannot be combined with size"),
        ({"flax": UNet((8, 8))}, "channels is missing"),
        ({"flax": UNet((8, 8)), "channels": 1, "runners": ["torch-eager"]}, "needs a PyTorch twin"),
    ],
)
def test_benchmark_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        dem_jax.benchmark(**arguments)


def test_flax_network_alone_selects_jax_runners():
    specs = list_experiment_specs(create_user_pair(UNet((8, 8)), None, 1), None, None, [], [], [])
    assert [(spec.case, spec.runners) for spec in specs] == [
        ("own-train", ["jax", "jax-plain"]),
        ("own-infer", ["jax", "jax-plain"]),
    ]


def test_graph_runner_is_a_default_only_on_a_gpu():
    assert "torch-graph" in select_runners([], has_twin=True, train=True, is_cpu=False)
    assert "torch-graph" not in select_runners([], has_twin=True, train=True, is_cpu=True)
    with pytest.raises(InputError, match="needs a CUDA device"):
        select_runners(["torch-graph"], has_twin=True, train=True, is_cpu=True)


@pytest.mark.parametrize(
    ("dtype", "requested", "expected"), [("float32", None, False), ("float32", True, True), ("bfloat16", None, True)]
)
def test_tf32_setting_applies_to_both_frameworks(torch, dtype, requested, expected):
    smaller = dataclasses.replace(BUILT_IN_PAIRS["dsrfb"], network=NetworkAdapter(DSRFB(8, 4, 2), 1))
    workloads, _ = smaller.create_workloads(False, dtype, 1, (13, 18), True, requested)
    assert [workload.allow_tf32 for workload in workloads.values()] == [expected, expected]


@pytest.mark.slow
def test_bench_config_times_loop_and_bare_step(run_command, terrain_set, tmp_path):
    settings = [word for setting in TINY_DSRFB for word in ("--set", setting)]
    options = ["--config", "dsrfb_small", "--data", terrain_set, "--steps", 3, "--rounds", 1, *settings]
    status, table, error = run_command("bench", *options, "--json", tmp_path / "b.json", "--chart", tmp_path / "b.png")
    assert status == 0, error
    step_row, loop_row = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert (step_row["runner"], loop_row["runner"]) == ("jax", "jax-loop")
    assert {entry["step_count"] for entry in loop_row["rounds"]} == {3}
    assert (loop_row["versus_jax"] is None) != (loop_row["no_ratio_reason"] is None)
    assert loop_row["flop_count"] > 0
    assert "a checkpoint every 3 steps" in table
