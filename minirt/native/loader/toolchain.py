"""What machine code from one process needs of another."""

import sys
from typing import Any

from minirt.native.loader import object_code, sources


def of_this_process() -> dict[str, Any]:
    """What code that is compiled here needs, as JSON values."""
    from importlib import metadata  # It is slow to import.

    triple, cpu, features = object_code.cpu_description()
    versions = {
        # Kernels share structs with the runtime, and a version number does not pin their layout.
        "minirt": f"{metadata.version('minirt')}+{sources.digest()[:16]}",
        "Python": "{}.{}".format(*sys.version_info),
        **{name: metadata.version(name) for name in ("numba", "llvmlite", "numpy")},
        "the platform": triple,
    }
    enabled = sorted(feature[1:] for feature in features.split(",") if feature.startswith("+"))
    return {"versions": versions, "cpu": cpu, "features": enabled}


def unmet(needed: dict[str, Any]) -> list[str]:
    """What this process lacks, in words. A CPU with more features will do."""
    here = of_this_process()
    problems = [
        f"{name} {version}, not {here['versions'].get(name)}"
        for name, version in needed["versions"].items()
        if version != here["versions"].get(name)
    ]
    if missing := sorted(set(needed["features"]) - set(here["features"])):
        problems.append(f"the CPU features {', '.join(missing)}")
    if not needed["features"] and needed["cpu"] not in ("generic", here["cpu"]):
        problems.append(f"the CPU {needed['cpu']}, not {here['cpu']}")  # its name implies features
    return problems
