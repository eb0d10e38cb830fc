"""GPT-2 on four devices. JAX needs a process of its own to run on minirt."""

import os

import pytest
from huggingface_hub import hf_hub_download
from support import ROOT, run_python

MODEL = "distilbert/distilgpt2"
PLAIN = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}


@pytest.mark.timeout(900)  # the first run downloads 350 MB
def test_the_model_continues_a_series_with_xlas_tokens():
    try:
        hf_hub_download(MODEL, "config.json")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    arguments = ROOT / "examples/jax_text.py", "1, 2, 3, 4, 5,", "--tokens", 8
    done = run_python(*arguments, env=PLAIN, timeout=900)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("1, 2, 3, 4, 5, 6, 7, 8, 9,\n") and "It agrees" in done.stdout
