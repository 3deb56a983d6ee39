import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread(_seeded_torch):
    """On networks this small, torch's threads only spin."""
    torch.set_num_threads(1)
