import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# The fork server must find `tests.preloaded` from any folder. Else it says nothing, and each child imports torch anew.
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def real_data():
    if not os.environ.get("DEEPSUP_DATA"):
        pytest.skip("set DEEPSUP_DATA to the folder of the real data sets")
    return Path(os.environ["DEEPSUP_DATA"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_after_first") and not item.get_closest_marker("slow"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)


def pytest_collection_finish():
    gc.freeze()  # a full collection would walk all the imported libraries, for a second each time


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
