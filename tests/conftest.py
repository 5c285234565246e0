import gc
import os
from collections import Counter
from pathlib import Path

import pytest
import torch

import mechfourier as mf
from tests import shapes

SHARED = Path(__file__).parents[2] / "shared"


def pytest_sessionstart(session):
    if not session.config.pluginmanager.has_plugin("dsession"):  # The process that only directs workers needs none.
        shapes.make_cheap()


def pytest_collection_modifyitems(items):
    """The files with long tests go first, and then those that train, so that parallel workers finish together."""
    heavy = Counter(item.path for item in items for mark in item.iter_markers() if mark.name in ("real", "slow"))
    items.sort(key=lambda item: (-heavy[item.path], item.path.parent.name != "training"))


def need(condition, reason):
    """Skip without something optional. CI has everything, so there it is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    need(SHARED.is_dir(), "needs the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="module", autouse=True)
def _survivors_set_aside():
    """The libraries and the cached models live to the end. Searching them for garbage is a waste."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _real_models_freed(request):
    if request.node.get_closest_marker("real"):
        gc.collect()


@pytest.fixture(autouse=True)
def _seeded():
    """A test draws the same numbers whichever tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_progress_bars():
    with mf.options(progress=False):
        yield


@pytest.fixture(scope="session")
def bert():
    return mf.load("google-bert/bert-base-uncased", device="cpu")


@pytest.fixture(scope="session")
def adder():
    return mf.load("gpt2-addition", device="cpu")


@pytest.fixture(scope="session")
def paragraphs(shared):
    """Every 17th long paragraph of WikiText-2's validation split, cut to 45 words."""
    long = [text for text in mf.read_texts(shared / "data/wikitext2/valid.raw.txt") if len(text.split()) > 80]
    return [" ".join(text.split()[:45]) for text in long[::17]]
