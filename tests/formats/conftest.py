import pytest
from PIL import Image

from d2ext.raster.info import is_image


@pytest.fixture
def folder(tmp_path):
    """Write files into a fresh folder: text or bytes as given, and a 200 x 100 image for None."""

    def write(files):
        root = tmp_path / "data"
        for name, content in files.items():
            path = root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                assert is_image(path)
                Image.new("RGB", (200, 100)).save(path)
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return root

    return write
