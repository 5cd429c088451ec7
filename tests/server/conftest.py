import pytest

from headrace.request import Sampling
from tests.chat.models import make_tokenizer
from tests.server.harness import Scripted, serving


@pytest.fixture(scope="session")
def scripted_site():
    with serving(Scripted(make_tokenizer()), sampling=Sampling(temperature=0.7, top_k=20)) as site:
        yield site


@pytest.fixture
def site(scripted_site):
    scripted_site.engine.reset()
    return scripted_site


@pytest.fixture
def engine(site):
    return site.engine
