import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate remembers the mixed precision for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
