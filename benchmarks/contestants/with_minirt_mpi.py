"""minirt's own loops, with one device in each process of an MPI job."""

import dataclasses

import minirt as mrt
from benchmarks.cases import Case, Trial
from benchmarks.contestants.with_minirt import loop_trial


def prepare(case: Case) -> Trial:
    mrt.distributed.initialize(num_local_devices=1)
    trial = loop_trial(case, mrt.make_mesh((case.devices,), ("x",)))
    return dataclasses.replace(
        trial, blocks=lambda: {mrt.process_index(): block for block in trial.blocks().values()}
    )
