import pytest
from serving import SMOLLM, serve


@pytest.fixture(scope="session")
def server():
    with serve("--num-speculative-tokens", 2) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="session")
def smollm():
    with serve("--kv-cache-tokens", 8192, model=SMOLLM) as running:
        yield running
