import numpy as np
import pytest


@pytest.fixture(scope="session")
def textures():
    """Three tiny black textures, for tests that render nothing."""
    return np.zeros((3, 4, 4, 3), np.uint8)
