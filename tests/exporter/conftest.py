import pytest

from runtime_cpu import InputError


@pytest.fixture
def refused(export, tmp_path):
    """Checks that an export fails with this message, and leaves nothing behind."""

    def check(message, **options):
        with pytest.raises(InputError, match=message):
            export(**{"output": tmp_path / "out" / "model.gguf", **options})
        assert not list(tmp_path.glob("out/*"))

    return check
