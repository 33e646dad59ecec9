import pytest

from tests.engines.driving import Rig
from tests.folders import save_tiny_model


@pytest.fixture(scope="module")
def untied_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("untied"), tie_word_embeddings=False)


@pytest.fixture(scope="module")
def rig(engine_name, untied_folder):
    rig = Rig(engine_name, untied_folder)
    yield rig
    rig.engine.close()
