import collections
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import fsspec
import hypothesis
import jax
import pytest
from jax._src import compiler

import easylaunch
import tiny
from easylaunch.cli.main import main
from easylaunch.distributed.backend import start_backend

# Threads of torch that spin while they wait for a busy core make it ten times slower.
os.environ["OMP_NUM_THREADS"] = "1"
jax.config.update("jax_num_cpu_devices", 8)
# Tiny models hardly run, and with these they compile in less than half the time. Later versions may lack the flag.
QUICK_COMPILES = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "XLA_FLAGS": "--xla_cpu_parallel_codegen_split_count=1"}
QUICK_COMPILES["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
if jax.__version_info__ < (0, 11):
    QUICK_COMPILES["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
if os.environ.get("JAX_PLATFORMS") == "cpu":
    os.environ |= QUICK_COMPILES
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    start_backend()  # As the product starts it, before a test does in another way.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

_all_devices = jax.devices
TEXT = " ".join(random.Random(0).choices(["alpha", "beta", "gamma", "delta", "pi\n"], k=600))


LONGEST_FILES = (
    "test_combinations", "hub/test_parity", "hosts/test_invariance", "objectives/test_grpo", "hosts/test_buckets",
    "kernels/test_compilers", "jobs/test_tpu", "hosts/test_failures", "parallel/test_experts", "jobs/test_slurm",
    "objectives/test_distillation", "generation/test_parity", "parallel/test_invariance", "config/test_reference",
    "planning/test_compilers", "training/test_branches", "hub/test_cases", "jobs/test_kubernetes", "models/test_parts",
    "jobs/test_local", "training/test_checkpoints", "hub/test_multimodal", "kernels/test_attention",
    "training/test_kills", "models/test_kinds", "jobs/test_ssh", "test_benchmarks", "generation/test_decoding",
    "kernels/test_fp8", "test_docs", "models/test_vision", "objectives/test_preference", "hub/test_experts",
    "objectives/test_scores", "generation/test_server", "hub/test_lora", "models/test_mixed_layers",
    "hub/test_llama_cpp", "runs/test_continuity", "hub/test_quantization", "generation/test_scores",
)  # fmt: skip


def _mark_unsampled_cases(items):
    counts = collections.Counter()
    for item in items:
        if (sampled := item.get_closest_marker("sampled")) and item.get_closest_marker("slow"):
            if counts[item.function] % sampled.args[0]:
                item.add_marker("exhaustive")
            counts[item.function] += 1


@pytest.hookimpl(tryfirst=True)  # Before -m selects by the marks.
def pytest_collection_modifyitems(items):
    _mark_unsampled_cases(items)
    # The longest files start first, so that no worker is left with one at the end.
    ranks = {Path(__file__).parent / f"{name}.py": rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """Each worker has a cache, since jobs' notes are in it. All workers and their processes share compiled programs."""
    own, base = tmp_path_factory.mktemp("cache"), tmp_path_factory.getbasetemp()
    compiled = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    compiled.mkdir(exist_ok=True)
    (own / "compiled").symlink_to(compiled)
    os.environ["EASYLAUNCH_CACHE"] = str(own)
    # The product keeps only slow compiles. Here the many quick ones add up to more.
    for name, value in {"compilation_cache_dir": str(compiled), "persistent_cache_min_compile_time_secs": 0}.items():
        os.environ[f"JAX_{name.upper()}"] = str(value)
        jax.config.update(f"jax_{name}", value)


@pytest.fixture(scope="session", autouse=True)
def recent_programs():
    """Programs for several CPU devices are not cached on disk, so a test's second run takes them from memory."""
    compile_anew, recent = compiler.compile_or_get_cached, {}

    def compile_once(backend, module, devices, options, host_callbacks, *rest):
        if devices.size == 1 or host_callbacks or backend.platform != "cpu":
            return compile_anew(backend, module, devices, options, host_callbacks, *rest)
        key = str(module), options.SerializeAsString(), tuple(devices.flat)
        program = recent.pop(key, None) or compile_anew(backend, module, devices, options, host_callbacks, *rest)
        recent[key] = program
        for oldest in list(recent)[:-100]:
            recent.pop(oldest, None)
        return program

    with mock.patch.object(compiler, "compile_or_get_cached", compile_once):
        yield


@pytest.fixture(autouse=True)
def no_cloud_clients(monkeypatch):
    """They look for a metadata server, so only the processes that tests start in a network namespace may use them."""
    find = fsspec.get_filesystem_class

    def guarded(scheme):
        assert scheme not in ("gs", "gcs", "s3", "s3a"), "see tests/hosts/test_buckets.py"
        return find(scheme)

    monkeypatch.setattr(fsspec, "get_filesystem_class", guarded)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """Each test works in an empty folder, beside a text of a few thousand bytes."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path


@pytest.fixture(autouse=True)
def devices(monkeypatch):
    """Runs see one of the 8 devices, until a test calls this with another count."""

    def use(count):
        monkeypatch.setattr(jax, "devices", lambda *backend: _all_devices(*backend)[:count])

    use(1)
    return use


@pytest.fixture
def optimized(monkeypatch):
    """XLA optimizes fully, and the processes that the test starts compile just as a user's do."""
    jax.devices()  # This process reads its flags now.
    for name in (*QUICK_COMPILES, "JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"):
        monkeypatch.delenv(name, raising=False)
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. Gives the status, standard output and standard error."""

    def run(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def _prepared(tmp_path_factory, shared_cache):
    """Runs that are trained once, and copied for each test that needs one."""
    folder = tmp_path_factory.mktemp("prepared")
    (folder / "text.txt").write_text(TEXT)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(jax, "devices", lambda *_: _all_devices()[:1])
        for name, step, checkpoint in (("stopped", 3, {}), ("stopped_at_4", 4, {"every": 2})):
            tiny.train(name, checkpoint=checkpoint, hooks={"stop": tiny.signal_at(step)})
            tiny.drop_saved_hooks(name)
        tiny.train("whole", checkpoint={"every": 2})
        easylaunch.export(tiny.train("first").run_dir, "base")
    return folder


def _copy(prepared, name, target):
    shutil.copytree(prepared / name, target)
    for file in target.rglob("config.toml"):
        file.write_text(file.read_text().replace(str(prepared), str(target.parent)))


@pytest.fixture
def stopped(_prepared, tmp_path):
    """`run` has made 3 of its 6 steps."""
    _copy(_prepared, "stopped", tmp_path / "run")


@pytest.fixture
def stopped_at_4(_prepared, tmp_path):
    """`run` has made 4 of its 6 steps, and has checkpoints of steps 2 and 4."""
    _copy(_prepared, "stopped_at_4", tmp_path / "run")


@pytest.fixture
def whole(_prepared, tmp_path):
    """`whole` is the same run, finished, with checkpoints of steps 2, 4 and 6."""
    _copy(_prepared, "whole", tmp_path / "whole")


@pytest.fixture
def made(_prepared, tmp_path):
    """`first` is a tiny finished run, and `base` its export."""
    for name in ("first", "base"):
        _copy(_prepared, name, tmp_path / name)
