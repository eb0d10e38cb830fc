"""Scripts that call `jax.distributed.initialize`, under `mpiexec`."""

import os
import socket

from support import run_job, run_script

SETTINGS = {"JAX_PLATFORMS": "minirt", "JAX_NUM_CPU_DEVICES": "2"}


def _free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_an_unchanged_script_saves_and_restores_with_orbax(tmp_path):
    source = """
import sys, jax, numpy as np, psutil
jax.distributed.initialize()
port = int(jax._src.distributed.global_state.coordinator_address.split(":")[1])
hosts = [c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == port]
assert all(host.endswith("127.0.0.1") for host in hosts) and bool(hosts) != jax.process_index()
import orbax.checkpoint as ocp
assert "minirt" in jax.devices()[0].client.platform_version
assert (jax.process_count(), jax.device_count(), jax.local_device_count()) == (2, 4, 2)
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
x = jax.jit(lambda: jax.numpy.arange(8.0), out_shardings=rows)()
with ocp.CheckpointManager(sys.argv[1]) as manager:
    manager.save(0, args=ocp.args.StandardSave({"x": x}))
    manager.wait_until_finished()
    back = manager.restore(0, args=ocp.args.StandardRestore({"x": x * 0}))["x"]
sys.stdout.write(f"{(back * x).sum():.0f} ")
"""
    done = run_job(2, "-c", source, tmp_path, **SETTINGS)
    assert (done.returncode, done.stdout) == (0, "140 140 "), done.stderr


def test_mpiexec_counts_for_more_than_the_slurm_job_around_it():
    source = """
import sys, jax
jax.distributed.initialize(initialization_timeout=60)
sys.stdout.write(f"{jax.process_count()} ")
"""
    # What both processes inherit from the one helper that mpiexec has Slurm start on a node.
    slurm = {"JOB_ID": "1", "STEP_NODELIST": "127.0.0.1", "NTASKS": "1", "PROCID": "0"}
    variables = {f"SLURM_{name}": value for name, value in (slurm | {"LOCALID": "0"}).items()}
    done = run_job(2, "-c", source, **SETTINGS, **variables)
    assert (done.returncode, done.stdout) == (0, "2 2 "), done.stderr


def test_counts_of_processes_that_disagree_are_an_error():
    source = f"""
import os, jax
address = {[_free_address(), _free_address()]}[int(os.environ["PMI_RANK"])]
jax.distributed.initialize(address, 1, 0, [0], coordinator_bind_address=address)
jax.devices()
"""
    done = run_job(2, "-c", source, **SETTINGS)
    assert done.returncode and "number 0 of 1, but for MPI and minirt" in done.stderr


def test_a_job_without_mpiexec_is_an_error():
    source = f"""
        import subprocess, sys
        script = '''if True:
            import sys, jax
            address = {_free_address()!r}
            jax.distributed.initialize(
                address, 2, int(sys.argv[1]), [0], coordinator_bind_address=address
            )
            jax.devices()
        '''
        both = [subprocess.Popen([sys.executable, "-c", script, rank]) for rank in "01"]
        print(*(process.wait() for process in both))
    """
    done = run_script(source, env=os.environ | SETTINGS)
    assert done.stdout == "1 1\n"
    assert done.stderr.count("of 2, but for MPI and minirt it is number 0 of 1") >= 2
