import pytest
from inference.blobs import blob_model, use_blobs


@pytest.fixture
def blob_predictor(tmp_path, monkeypatch):
    """Work in an empty folder, where every model loads as this stand-in."""
    monkeypatch.chdir(tmp_path)
    use_blobs(monkeypatch.setattr, model := blob_model())
    return model
