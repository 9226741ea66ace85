"""Settings shared by the tests and the docstring examples."""

import os

# Sharding tests need several devices, and the count is fixed when JAX starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test processes share one GPU.

from pathlib import Path

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax

hypothesis.settings.register_profile(
    "qjax",
    derandomize=True,
    deadline=None,
    max_examples=12,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("qjax")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("needs the CPU as the default back end")


@pytest.fixture(autouse=True)
def _example_names(request, doctest_namespace):
    if not isinstance(request.node, pytest.DoctestItem):
        return
    from flax import nnx

    doctest_namespace.update(jax=jax, jnp=jnp, np=np, nnx=nnx, qjax=qjax, ops=qjax.ops)


@pytest.fixture(params=["fast", "portable"])
def both_ways(request):
    """Runs a test on the platform's kernels and on the portable definitions."""
    with qjax.portable(request.param == "portable"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def models():
    """The folder of real models, which are not part of the repository."""
    if "QJAX_TEST_MODELS" not in os.environ:
        pytest.skip("set QJAX_TEST_MODELS to a folder of real quantized models")
    return Path(os.environ["QJAX_TEST_MODELS"])
