import json

import pytest


@pytest.fixture
def score(crg):
    """The metrics, or the error message."""

    def run(*arguments):
        result = crg("score", *arguments, "--tagger", "bundled", "--json", model=None)
        return result.stderr if result.exit_code else json.loads(result.stdout)

    return run
