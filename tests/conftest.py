import os
import signal
import zlib

import pytest

# Tests run side by side, and many start several processes.
os.environ.setdefault("FLEETTRAIN_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A shell starts background commands with Ctrl-C ignored, which the tests' jobs would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def seed_by(name):
    """Initial weights come from the global generators, which a process starts at random.

    Seeded by name, a test draws the same whichever tests ran before it. TEST_SEED gives other
    draws, to see whether a test passes by luck.
    """
    from fleettrain.core.seeding import seed_all

    seed_all(zlib.crc32(name.encode()), int(os.environ.get("TEST_SEED", 0)))


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    seed_by(fixturedef.argname)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    seed_by(item.nodeid)


def pytest_collection_modifyitems(items):
    """Files that start jobs take longest, so they go first, and no core idles at the end."""
    items.sort(
        key=lambda item: (item.path.name != "test_soak.py", not hasattr(item.module, "jobs"))
    )


@pytest.fixture(autouse=True)
def paddle_is_left_as_it_was():
    """Whatever a test does, errors included, the process must still be able to train."""
    import paddle

    yield
    modes = {"dynamic": paddle.in_dynamic_mode(), "gradients": paddle.is_grad_enabled()}
    paddle.disable_static()
    paddle.set_grad_enabled(True)
    assert all(modes.values()), modes
