import os
import random

import fsspec
import hypothesis
import jax
import pytest

from easylaunch.cli.main import main

# Threads of torch that spin while they wait for a busy core make it ten times slower.
os.environ["OMP_NUM_THREADS"] = "1"
jax.config.update("jax_num_cpu_devices", 8)
# Tiny models hardly run, and with these they compile in less than half the time. Later versions may lack the flag.
QUICK_COMPILES = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
QUICK_COMPILES |= {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"} if jax.__version_info__ < (0, 11) else {}
if os.environ.get("JAX_PLATFORMS") == "cpu":
    os.environ |= QUICK_COMPILES
    jax.config.update("jax_disable_most_optimizations", True)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

_all_devices = jax.devices


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for the session, so each tiny model is compiled once. Jobs' notes are in it, so workers share none."""
    os.environ["EASYLAUNCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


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
    words = random.Random(0).choices(["alpha", "beta", "gamma", "delta", "pi\n"], k=600)
    (tmp_path / "text.txt").write_text(" ".join(words))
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
    for name in QUICK_COMPILES:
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
