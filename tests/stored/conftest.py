import pytest

from tests.stored.releases import FIXTURES, RELEASES


@pytest.fixture(params=RELEASES)
def release(request):
    """The folder of what one release stored."""
    return FIXTURES / request.param
