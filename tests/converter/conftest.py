import pytest
from output_support import contents
from support import make_checkpoint


@pytest.fixture
def source(tmp_path):
    """A checkpoint, which the test must leave as it was."""
    folder = make_checkpoint(tmp_path / "source")
    before = contents(folder)
    yield folder
    assert contents(folder) == before
