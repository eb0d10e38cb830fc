"""`save_checkpoint` and `load_checkpoint`.

Each save writes files with a prefix of its own, and then replaces the manifest in one step. Only
after that are the old checkpoint's files removed, so the folder is whole at every moment.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
from collections.abc import Callable

from minirt.arrays.array import Array
from minirt.arrays.filling import own_blocks
from minirt.arrays.host_exchange import is_alone, run_in_one, together
from minirt.client import default_client
from minirt.core.drafts import Draft, sync_folder
from minirt.core.interrupts import Held
from minirt.core.tree_util import Tree
from minirt.errors import ArgumentTypeError, Error, InvalidArgumentError
from minirt.io.checkpoints import blocks, manifest, sharing
from minirt.io.npy import checked_path
from minirt.sharding.current_mesh import get_mesh
from minirt.sharding.mesh import Mesh
from minirt.sparse import csr_array

_PREFIX = re.compile(r"[0-9a-f]{16}")


def _described(value: manifest.Stored) -> tuple[object, blocks.ArrayRecord | None]:
    """The array's devices and, if this process has any of them, its record."""
    if not isinstance(value, Array):
        return None, blocks.record_of(value)
    is_here = value.block_until_ready().array_type.tiling.local_positions
    return value.sharding.mesh.flat_ids, blocks.record_of(value) if is_here else None


def _agreed_records(reports: list[list[tuple[object, blocks.ArrayRecord | None]]]) -> list[object]:
    records: list[object] = []
    counts = {len(report) for report in reports}
    for column in zip(*reports, strict=False):
        known = [record for _, record in column if record]
        is_alike = all(devices == column[0][0] for devices, _ in column)
        if is_alike and all(record == known[0] for record in known):
            records.append(dataclasses.asdict(known[0]))
    if counts != {len(records)}:
        raise InvalidArgumentError(
            "The processes gave save_checkpoint different arrays. All must save the same tree, of "
            "arrays on the same devices: join parts with make_array_from_process_local_data."
        )
    return records


def save_checkpoint(path: str | os.PathLike[str], tree: Tree) -> None:
    """Write a nested state of arrays, numbers and strings to the folder `path`.

    Each process writes its own blocks, and process 0 the values that are on the host. A checkpoint
    that is there already is replaced only once the new one is whole. Saves to one folder take
    turns, and one that fails removes what it wrote.
    """
    arrays: list[manifest.Stored] = []
    problem, folder, node = None, "", None
    try:
        folder = checked_path(path, "save_checkpoint(path, tree)")
        node = manifest.encode(tree, arrays)
    except Error as error:
        problem = error  # raised below, where all processes learn of it
    meshes = (value.sharding.mesh for value in arrays if isinstance(value, Array))
    client = next((mesh.client for mesh in meshes), None) or default_client()
    with together(client, "save_checkpoint") as reports:
        if problem:
            raise problem
        reports.append([*map(_described, arrays)])
    records = _agreed_records(reports)

    def commit() -> None:
        content = {"format": manifest.FORMAT, "version": manifest.VERSION, "files": prefix}
        content |= {"tree": node, "arrays": records, "checksums": dict(checksums)}
        with Draft(os.path.join(os.path.abspath(folder), manifest.NAME), is_shared=False) as draft:
            with open(draft.path, "w") as file:
                json.dump(manifest.with_checksum(content), file)
            draft.commit()
        turn.close()

    with contextlib.ExitStack() as turn:
        saving = sharing.saving(folder, is_alone=is_alone(client))
        prefix = run_in_one(client, "save_checkpoint", lambda: turn.enter_context(saving))
        with Held():  # A handler that saved to this folder would wait for this turn for good.
            with together(client, "save_checkpoint") as checksums:
                for number, value in enumerate(arrays):
                    for block, own in own_blocks(value, client.process_index == 0).items():
                        name = blocks.file_name(prefix, number, block)
                        checksums.append((name, blocks.write(os.path.join(folder, name), own)))
                sync_folder(folder)
            run_in_one(client, "save_checkpoint", commit)


def _read(folder: str, content: dict[str, manifest.Json], mesh: Mesh | None) -> Callable[[], Tree]:
    """Returns what makes the tree. Planning a sparse matrix takes all processes, so it must wait
    until all have read their part."""
    path = os.path.join(folder, manifest.NAME)
    if "checksum" in content and content != manifest.with_checksum(content):
        raise manifest.damaged(path, "its text is not what was saved")

    @functools.cache
    def array(number: int) -> Tree:
        record, prefix = blocks.ArrayRecord(**content["arrays"][number]), content["files"]
        if not _PREFIX.fullmatch(prefix) or type(number) is not int:  # they make a file's name
            raise manifest.damaged(path, "it names a file that is not a checkpoint's")
        return blocks.Reader(folder, prefix, number, record, content["checksums"]).read(mesh)

    try:
        manifest.decode(content["tree"], array, dict)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        if isinstance(error, Error) and folder in str(error):
            raise
        raise manifest.damaged(path, repr(error)) from error
    return lambda: manifest.decode(content["tree"], array, csr_array.from_record)


def load_checkpoint(path: str | os.PathLike[str], *, mesh: Mesh | None = None) -> Tree:
    """The state that `save_checkpoint` wrote, with its sharded arrays on `mesh` or the current one.

    On a mesh of the same shape they are cut as they were, and on another evenly.
    """
    if not isinstance(mesh, Mesh | None):
        raise ArgumentTypeError(f"mesh is {mesh!r}. Give a Mesh, or None for the current one.")
    mesh = mesh or get_mesh()
    client = mesh.client if mesh else default_client()
    # A save may come between two processes, or on a file system without locks, between two files.
    failure, tried = None, None
    while True:
        with contextlib.ExitStack() as held:
            with together(client, "load_checkpoint") as versions:
                folder = checked_path(path, "load_checkpoint(path)")
                content = held.enter_context(sharing.loading(folder))
                versions.append((folder, str(content.get("files"))))
            if failure and versions == tried:
                raise failure
            try:
                with together(client, "load_checkpoint"):
                    if len(set(versions)) > len(dict(versions)):
                        raise InvalidArgumentError(
                            f"The processes find different checkpoints in {folder!r}. Put it on a "
                            "file system that they share, or give each machine the same copy."
                        )
                    make_tree = _read(folder, content, mesh)
                break
            except InvalidArgumentError as error:
                failure, tried = error, versions
    return make_tree()
