"""Random programs of views, writes, reads and scalars, which run on NumPy's arrays and on ours."""

import math

import numpy as np


class Writer:
    """Writes a program line by line, and runs it in NumPy to know which lines are valid."""

    def __init__(self, seed, shape, reads):
        self.rng, self.reads = np.random.default_rng(seed), reads
        self.first = self.rng.integers(-9, 10, shape).astype(float)
        self.scope = {"xp": np, "v0": self.first.copy(), "seen": []}
        self.names, self.lines = ["v0"], []

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def slice(self, n):
        a, b = sorted(self.rng.integers(0, n + 1, 2))
        return self.pick([":", ":", "1:", ":-1", "1:-1", "::2", "::-1", f"{a}:{b}", f"{b}:{a}:-3"])

    def key(self, x):
        parts = []
        for n in x.shape[: self.rng.integers(1, x.ndim + 1)] if x.ndim else ():
            parts += ["None"] * (self.rng.random() < 0.1)
            is_index = n and self.rng.random() < 0.25
            parts.append(str(self.rng.integers(-n, n)) if is_index else self.slice(n))
        return ", ".join([*parts, "..."])

    def element(self, x):
        return "".join(f"{self.rng.integers(-n, n)}, " for n in x.shape) or "()"

    def view(self, name, x):
        factor = self.pick([n for n in range(1, 7) if x.size % n == 0])
        return self.pick(
            [f"{name}[{self.key(x)}]"] * 6
            + [
                f"{name}.T",
                f"{name}.transpose({self.rng.permutation(x.ndim).tolist()})",
                f"{name}.reshape({factor}, {x.size // factor})",
                f"{name}.reshape({x.size // factor}, {factor}, order='F').copy()",
                f"{name}.ravel()",
                f"xp.flip({name}, -1)",
                f"xp.array_split({name}, 3)[1]",
                f"{name}.squeeze()",
                f"{name}.diagonal(1)",
                f"xp.broadcast_to({name}, (2, *{name}.shape))",
                f"xp.lib.stride_tricks.sliding_window_view({name}, 3, 0)",
            ]
        )

    def value(self, x):
        """An expression that broadcasts to `x`, and may overlap it."""
        alike = [name for name in self.names if self.scope[name].shape in (x.shape, x.shape[1:])]
        other = self.pick(self.names)
        choices = [str(self.rng.integers(-5, 5)), f"{other}[{self.element(self.scope[other])}]"]
        for name in alike:
            choices += [name, f"{name}[::-1]", f"({name} - {self.pick(alike)} + 1)"]
        return self.pick(choices)

    def line(self):
        name = self.pick(self.names)
        x, new = self.scope[name], f"v{len(self.names)}"
        key = self.key(x)
        part = eval(f"{name}[{key}]", self.scope)
        rows = self.rng.permutation(len(x))[:3].tolist() if x.ndim else []
        lines = [f"{new} = {self.view(name, x)}"] * 6 + [
            f"{new} = {name}.copy()",
            f"{new} = xp.asarray({name} - {self.value(x)}).copy()",
            f"{name}[{key}] = {self.value(part)}",
            f"{name}[{key}] -= {self.value(part)}",
            f"{name} += {self.value(x)}",
            f"{name}[1:] = {name}[:-1]",
            f"{name}[{self.element(x)}] += 2",
            f"{name}[{name} > 3] = -1",
            f"{name}[{rows}] = 7",
            f"{name}.fill(2)",
            f"{name}.flat[1::5] = 3",
            f"xp.maximum({name}, {self.value(x)}, out={name})",
            f"t = {name}[{self.element(x)}]; seen.append(t); t += 1; {name}[...] -= t",
            f"seen.append({name}.sum())",
        ]
        return self.pick(lines + [f"seen.append(float({name}.max()))"] * self.reads), new

    def write(self, count):
        while len(self.lines) < count:
            try:
                line, new = self.line()
                saved = len(self.scope["seen"])
                if " = " in line and not line.startswith(new):  # It must not fail half way.
                    name = line.removeprefix("t = ").partition("[")[0]
                    assert name not in self.scope or self.scope[name].flags.writeable
                exec(line, self.scope)
            except (AssertionError, IndexError, ValueError, TypeError):
                continue
            assert len(self.scope["seen"]) >= saved
            self.lines.append(line)
            made = self.scope.get(new)
            if isinstance(made, np.ndarray) and made.size <= 4 * self.first.size:
                self.names.append(new)
            else:
                self.scope.pop(new, None)
        return self


def check_program(xp, seed, shape, place, *, jit=None, read=np.asarray, count=14):
    """Run a random program on `place(data)`, perhaps under `jit`, and compare with NumPy."""
    writer = Writer(seed, shape, reads=jit is None).write(count)
    text = "\n".join(writer.lines)

    def run(v0):
        scope = {"xp": xp, "v0": v0, "seen": []}
        exec(text, scope)
        return [scope[name] for name in writer.names], scope["seen"]

    given = place(writer.first)
    arrays, seen = (jit(run) if jit else run)(given)
    expected = [writer.scope[name] for name in writer.names]
    for found, wanted in zip([given, *arrays], [expected[0], *expected], strict=True):
        np.testing.assert_array_equal(read(found), wanted, text, strict=True)
    assert [float(x) for x in seen] == writer.scope["seen"], text
    for x, wanted in zip(arrays, expected, strict=True) if jit is None else ():
        assert xp.shares_memory(x, given) == np.shares_memory(wanted, expected[0]), text
        if math.prod(x.shape):
            flags = [(y.flags.c_contiguous, y.flags.writeable) for y in (x, wanted)]
            assert flags[0] == flags[1], text
