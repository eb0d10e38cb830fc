"""The cases on one device. Listing them imports no JAX."""

from benchmarks.cases import Case
from benchmarks.one_device import jax_operations, numpy_operations, small_calls
from benchmarks.one_device.operands import SIDES

_MODULES = {
    "networks": "mlp_training resnet_training unet_training mobilenet_inference "
    "transformer_training transformer_decoding lstm_training gru_inference graph_network_training "
    "embedding_training physics_informed_gradient",
    "statistics": "nuts_logistic_regression hmc_hierarchical_model variational_inference "
    "kalman_filters particle_filter hidden_markov_gradient gaussian_process_gradient",
    "solvers": "ode_ensemble neural_ode_gradient spectral_flow sparse_conjugate_gradient "
    "molecular_dynamics wave_equation optimal_transport",
}
PROGRAMS = {name: module for module, names in _MODULES.items() for name in names.split()}
"""The module of each program's function."""
COMPUTE_BOUND = ("resnet_training", "transformer_training", "unet_training", "molecular_dynamics")

JAX, NUMPY = "jax: ", "numpy: "
JAX_OPERATIONS, NUMPY_OPERATIONS = (
    {
        f"{prefix}{name}, {size}": (operation, side)
        for size, side in SIDES.items()
        for name, operation in module.OPERATIONS.items()
    }
    for prefix, module in ((JAX, jax_operations), (NUMPY, numpy_operations))
)
LONG_PROGRAMS = {f"first_call_of_{count:,}_operations": count for count in (1000, 10_000)}
CORES = "all_cores:_"
"""Before a program's name: the same program, but compared with minirt on one core."""

_WORKS = {*PROGRAMS, *JAX_OPERATIONS, *NUMPY_OPERATIONS, *small_calls.STATEMENTS, *LONG_PROGRAMS}


def is_listed(case: Case) -> bool:
    return case.work.removeprefix(CORES) in _WORKS


def tolerance(case: Case) -> float | None:
    """For those whose answers are less exact than their dtypes: a share of the largest element."""
    # A particle that is resampled otherwise, or a step that is refused, changes all that follows.
    return {"particle_filter": 1e-2, "ode_ensemble": 1e-2}.get(case.work)
