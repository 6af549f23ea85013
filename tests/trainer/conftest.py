import pytest

from tests.support import tiny


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """These tests concern the loop, and two layers take half the time of four."""
    return tiny.write_model(tmp_path_factory.mktemp("two-layers"), num_hidden_layers=2)
