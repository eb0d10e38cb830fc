"""The handlers that libraries have registered with jaxlib, and one loaded program's use of each."""

import ctypes
import functools
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from minirt.compile.library.ffi import api_native
from minirt.compile.library.ffi.api_native import Handler, Site
from minirt.core.numpy_internals import capsule_pointer
from minirt.errors import CompileError
from minirt.native.language.structs import Arena, Words

_PREFIX = "minirt.ffi$"
_LAPACK = re.compile(r"lapack_[sdcz][a-z0-9]{3,5}_ffi")
_Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# jaxlib can be asked for the rest, but not for these.
_instantiators: dict[str, int] = {}
_deleters: dict[int, int] = {}


@functools.cache
def listen() -> None:
    """Receive the CPU's registrations, as its backend does, and pass them on to XLA.

    jaxlib takes one listener, so this must come before XLA's own client is made.
    """
    from jaxlib import _jax, xla_client

    def add_type(name: str, registration: Any) -> None:
        _jax.register_custom_type(name, registration)
        if "type_info" in registration:
            type_id = Words(capsule_pointer(registration["type_id"]))[0]
            _deleters[type_id] = Words(capsule_pointer(registration["type_info"]))[2]

    def add_target(name: str | bytes, stages: Any, /, *rest: Any, **options: Any) -> None:
        _jax.register_custom_call_target(name, stages, *rest, **options)
        if isinstance(stages, Mapping) and "instantiate" in stages:
            key = name.decode() if isinstance(name, bytes) else name
            _instantiators[key] = capsule_pointer(stages["instantiate"])

    xla_client.register_custom_type_handler("cpu", add_type)
    xla_client.register_custom_call_handler("cpu", add_target)


def is_lapack(target: str) -> bool:
    """Whether it is one of jaxlib's own handlers, whose ways are known."""
    return bool(_LAPACK.fullmatch(target))


def handler_of(target: str) -> int:
    from jaxlib import lapack, xla_client

    import jax.lax  # noqa: F401  (registers jaxlib's own handlers)  # isort: skip

    listen()
    stages = xla_client.custom_call_targets("Host").get(target)
    if stages is None:
        raise CompileError(
            f"No FFI handler registered for {target} on a platform Host. Import the library that "
            "has it, or call jax.ffi.register_ffi_target with platform='cpu'."
        )
    if not isinstance(stages, Mapping):
        raise CompileError(
            f"The custom call {target} was registered with api_version=0. Only handlers for XLA's "
            "typed FFI can be called."
        )
    if is_lapack(target):
        lapack.prepare_lapack_call("", np.dtype("f4"))  # JAX does so only as it lowers such a call
    return capsule_pointer(stages["execute"])


class LoadedSite:
    """The handler's state, if it has any, ends with this object."""

    def __init__(self, target: str) -> None:
        arena = Arena()
        site = Site(arena.allocate(Site.SIZE))
        site.api, site.execute = api_native.api(), Handler(handler_of(target))
        site.instantiate = Handler(_instantiators.get(target, 0))
        api_native.prepare_site(site)
        self.address = site.address
        weakref.finalize(self, _end, site, arena).atexit = False


def _end(site: Site, _: Arena) -> None:
    if site.state and (deleter := _deleters.get(site.state_type)):
        _Deleter(deleter)(site.state)


def site_symbol(target: str, number: int) -> str:
    """What a program imports for one call. `number` tells its calls of one target apart."""
    return f"{_PREFIX}{target.encode().hex()}${number}"


def _target_of(symbol: str) -> str:
    return bytes.fromhex(symbol.split("$")[1]).decode()


def load_sites(imports: Iterable[str]) -> dict[str, LoadedSite]:
    """A new site for each of those symbols that stands for one."""
    return {
        symbol: LoadedSite(_target_of(symbol)) for symbol in imports if symbol.startswith(_PREFIX)
    }


def is_blas(symbol: str) -> bool:
    return symbol.startswith(_PREFIX) and is_lapack(_target_of(symbol))
