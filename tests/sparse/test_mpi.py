from pathlib import Path

from support import run_job


def test_two_processes(tmp_path):
    done = run_job(2, Path(__file__).with_name("mpi_job.py"), tmp_path)
    assert (done.returncode, done.stdout.split()) == (0, ["passed"] * 2), done.stderr
