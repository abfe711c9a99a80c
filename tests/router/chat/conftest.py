from functools import cache

import pytest

from tests.router.chat.chat_families import FAMILIES


@pytest.fixture(scope="session")
def family_files(tmp_path_factory):
    return cache(lambda name: FAMILIES[name].write(tmp_path_factory.mktemp("family")))
