import json

import numpy as np
import pytest
from typer.testing import CliRunner

from headrace.cli.app import build_app
from tests.tiny import write_flash


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_flash(tmp_path_factory.mktemp("cli") / "tiny.gguf", layers=2, attention_interval=2, context=256)


@pytest.fixture
def tokens(tmp_path):
    (path := tmp_path / "ids.json").write_text(json.dumps(np.random.default_rng(0).integers(320, size=24).tolist()))
    return path


@pytest.fixture
def headrace():
    """Runs a command in this process, and checks its exit status."""

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return invoke
