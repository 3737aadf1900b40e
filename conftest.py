"""Shared by the tests and by the examples in docstrings and docs."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import tdfunc
from tdfunc.graph import verifier

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
torch.set_num_threads(1)
verifier.IS_ON = True


def pytest_addoption(parser):
    parser.addoption("--default-device", help="where the tests make their tensors, such as cuda")


def pytest_configure(config):
    if device := config.getoption("--default-device"):
        torch.set_default_device(device)


@pytest.fixture(autouse=True)
def _settings_of_torch():
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # the first `torch.compile` switches it off


@pytest.fixture(autouse=True, scope="session")
def _example_names(doctest_namespace):
    doctest_namespace.update(torch=torch, tdfunc=tdfunc)


@pytest.fixture(autouse=True)
def _example_folder(request):
    """Examples write their files into a temporary folder."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
