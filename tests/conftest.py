import os

import pytest
from support.loopback import serve_fixture  # noqa: F401
from support.network import enter_private_network
from support.world import NOBODY, World, temporary_root

enter_private_network()


def make_world(uid=None):
    world = World(temporary_root(), uid)
    yield world
    world.close()


@pytest.fixture
def world():
    yield from make_world()


@pytest.fixture(params=[None, NOBODY] if os.geteuid() == 0 else [None], ids=lambda uid: "nobody" if uid else "self")
def each_user(request):
    """A world as the user who runs the tests and, if that is root, as an ordinary user too."""
    yield from make_world(request.param)
