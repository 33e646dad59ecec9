import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Starts with the guides, the longest tests, so that no worker is left alone with them."""
    items.sort(key=lambda item: "from_a_wheel" not in getattr(item, "fixturenames", ()))
