from pathlib import Path

import pytest

from one_chain import RANKS
from ranks import launch


@pytest.fixture(scope="session")
def results(tmp_path_factory):
    """What the ranks return. Starting them is slow, so these modules share one launch."""
    modules = [
        Path(__file__).with_name(name)
        for name in ("test_ranks.py", "test_shards.py", "test_plain_shards.py")
    ]
    return launch(modules, RANKS, tmp_path_factory.mktemp("ranks"))
