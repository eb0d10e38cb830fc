"""`PartitionSpec`: along which mesh axes each dimension of an array is sharded."""

from collections.abc import Iterator, Sequence

from minirt.errors import ArgumentTypeError, InvalidArgumentError

Entry = str | tuple[str, ...] | None


def _entry(given: object) -> Entry:
    if given is None or isinstance(given, str):
        return given
    if not isinstance(given, tuple | list) or not all(isinstance(name, str) for name in given):
        raise ArgumentTypeError(
            "An entry of a PartitionSpec is None, an axis name or a tuple of names, but got "
            f"{given!r}."
        )
    return tuple(given) if len(given) > 1 else next(iter(given), None)


class PartitionSpec:
    """For each leading dimension: None to leave it whole, a name, or a tuple of names."""

    __slots__ = ("_entries",)

    def __init__(self, *entries: str | Sequence[str] | None) -> None:
        self._entries = tuple(map(_entry, entries))

    def axes(self) -> tuple[tuple[str, ...], ...]:
        """Each entry as a tuple of names."""
        return tuple((entry,) if isinstance(entry, str) else entry or () for entry in self._entries)

    def check_names(self, axis_names: tuple[str, ...], what: str) -> None:
        used = [name for names in self.axes() for name in names]
        for name in used:
            if name not in axis_names:
                raise InvalidArgumentError(
                    f"{what} names axis {name!r}, but the mesh has {axis_names}. Use one of those, "
                    "or None to leave that dimension whole."
                )
            if used.count(name) > 1:
                raise InvalidArgumentError(
                    f"{what} is {self}, which names axis {name!r} twice. An axis can shard only "
                    "one dimension."
                )

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __getitem__(self, index: int | slice) -> Entry | tuple[Entry, ...]:
        return self._entries[index]

    def __eq__(self, other: object) -> bool:
        return self._entries == (other._entries if isinstance(other, PartitionSpec) else other)

    def __hash__(self) -> int:
        return hash(self._entries)

    def __reduce__(self) -> tuple[object, ...]:
        return PartitionSpec, self._entries

    def __repr__(self) -> str:
        return f"P({', '.join(map(repr, self._entries))})"


P = PartitionSpec


def checked_spec(spec: object, what: str) -> PartitionSpec:
    """None stands for `P()`."""
    if spec is not None and not isinstance(spec, PartitionSpec):
        example = f"P({spec!r})" if isinstance(spec, str) else "P('x')"
        raise ArgumentTypeError(
            f"{what} is {spec!r}, but it must be a PartitionSpec, such as {example} or P()."
        )
    return PartitionSpec() if spec is None else spec
