"""A two-stage pipeline on two replicas, written on the runtime interface alone.

Stage 0 takes a batch from its infeed and applies a layer. Stage 1 gets the activations by ppermute
and applies a second layer. The replicas' losses are then added up over replica groups.
"""

import argparse
import contextlib

import common
import numpy as np

import minirt as mrt

REPLICAS, STAGES = 2, 2
BATCH, WIDTH, MICROBATCHES = 64, 128, 4
INFLIGHT = 3
SAME_STAGE = mrt.IotaReplicaGroups(STAGES, REPLICAS, [REPLICAS, STAGES], [1, 0])  # {0,2},{1,3}


def step(weights, total):
    """While stage 1 works on one microbatch, stage 0 works on the next."""
    is_first = mrt.axis_index("partition") == 0
    batch, activations, loss = np.empty((BATCH, WIDTH)), np.zeros((BATCH, WIDTH)), 0.0
    for _ in range(MICROBATCHES):
        if is_first:
            np.dot(mrt.infeed(batch), weights, activations)
            np.tanh(activations, activations)
        mrt.ppermute(activations, "partition", [(0, 1)], out=batch)
        if not is_first:
            loss += np.square(batch @ weights).mean()
    return total + mrt.all_reduce(loss, SAME_STAGE)


def main(options: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    layers = rng.normal(size=(STAGES, WIDTH, WIDTH)) / np.sqrt(WIDTH)
    batches = rng.normal(size=(8, REPLICAS, MICROBATCHES, BATCH, WIDTH))
    tracing = mrt.profile(options.trace) if options.trace else contextlib.nullcontext()

    with mrt.Client(REPLICAS * STAGES, max_inflight_computations=INFLIGHT) as client, tracing:
        assignment = client.default_device_assignment(REPLICAS, STAGES)
        specs = [mrt.ShapeSpec((WIDTH, WIDTH), np.float64), mrt.ShapeSpec((), np.float64)]
        executable = client.compile(step, specs, device_assignment=assignment)
        weights = [
            client.buffer_from_host(layers[assignment.partition_id_for_device(device.id)], device)
            for device in executable.devices
        ]
        totals, deepest = [0.0] * len(weights), 0
        for index in common.progress(range(options.steps), "step"):
            # This blocks while INFLIGHT launches are unfinished, which also bounds the infeeds.
            run = executable.execute(list(zip(weights, totals, strict=True)), launch_id=index)
            totals = [total for [total] in run.outputs]
            deepest = max(deepest, executable.devices[0].inflight_computations)
            with mrt.annotate(f"feed step {index}"):
                for replica, microbatches in enumerate(batches[index % len(batches)]):
                    client.lookup_device(assignment[replica, 0]).transfer_to_infeed(
                        tuple(microbatches)
                    )
        found = float(totals[-1].to_numpy())

    losses = np.square(np.tanh(batches @ layers[0]) @ layers[1]).mean(axis=(3, 4)).sum(axis=(1, 2))
    expected = np.resize(losses, options.steps).sum()
    print(f"{assignment}: {options.steps} steps, at most {deepest} in flight")
    print(f"minirt: total loss {found:.10g}\nNumPy:  total loss {expected:.10g}")
    common.conclude(np.isclose(found, expected, rtol=1e-10))
    if options.trace:
        print(f"{tracing.summary()}\nOpen {options.trace} in Perfetto.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=common.positive, default=40, help="(%(default)s)")
parser.add_argument("--trace", type=common.output_path, metavar="PATH", help="write a trace")
parser.set_defaults(mpi=False, devices=None)

if __name__ == "__main__":
    common.run(main, parser.parse_args())
