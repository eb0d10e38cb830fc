import sys

import pytest
from support import ROOT

import minirt as mrt

# As when an example runs as a script.
sys.path.insert(0, str(ROOT / "examples"))


@pytest.fixture
def run(client, capsys):
    """Run an example's command line in this process, and return what it printed."""
    import common

    def run(example, *arguments):
        try:
            common.run(example.main, example.parser.parse_args(list(map(str, arguments))))
        finally:
            made = mrt.default_client()
            mrt.set_default_client(client)
            if made is not client:
                made.close()
        return capsys.readouterr().out

    return run
