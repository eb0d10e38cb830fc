"""`set_mesh`: the mesh that stands in wherever a call names none."""

from typing import Any

from minirt.errors import ArgumentTypeError, FailedPreconditionError
from minirt.sharding.mesh import Mesh, current


class MeshScope:
    """Sets `holder.mesh` at once, and puts the old one back at the end of a `with`."""

    def __init__(self, name: str, holder: Any, mesh: Mesh | None) -> None:
        self._name, self._holder, self._mesh = name, holder, mesh
        self._previous, holder.mesh = holder.mesh, mesh

    def __enter__(self) -> Any:
        self._holder.mesh = self._mesh
        return self._mesh

    def __exit__(self, *_: object) -> None:
        self._holder.mesh = self._previous

    def __repr__(self) -> str:
        return f"{self._name}({self._mesh})"


def set_mesh(mesh: Mesh | None) -> MeshScope:
    """Make `mesh` this thread's current mesh: from now on or, in a `with`, until the block ends.

    `shard_map` then needs no `mesh=`, and a bare spec serves as a sharding. None unsets it.
    """
    if not isinstance(mesh, Mesh | None):
        raise ArgumentTypeError(f"set_mesh takes a Mesh or None, but got {mesh!r}. Use make_mesh.")
    return MeshScope("set_mesh", current, mesh)


def get_mesh() -> Mesh | None:
    """This thread's current mesh, or None."""
    return current.mesh


def required_mesh(what: str, alternative: str) -> Mesh:
    if current.mesh is None:
        raise FailedPreconditionError(
            f"{what} needs a mesh, but this thread has none set. Call set_mesh(mesh) first, or "
            f"{alternative}."
        )
    return current.mesh
