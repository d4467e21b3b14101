import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which are not part of the project."""
    folder = os.environ.get("D2EXT_TEST_DATA")
    if not folder:
        pytest.skip("D2EXT_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device(request.param)
