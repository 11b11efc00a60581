import pytest

from patchfold.composite.tiling import bands, storage


@pytest.fixture
def short_bands(monkeypatch):
    """So that small images take many steps."""
    monkeypatch.setattr(bands, "_HOST_STEP", 200)
    monkeypatch.setattr(bands, "_DEVICE_STEP", 200)
    monkeypatch.setattr(storage, "_LEAST_BYTES", 1)
