"""The disk cache, as new processes see it."""

import ast
import concurrent.futures
import os
import re
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
from support import COUNT_COMPILATIONS, run_python, run_script

import minirt as mrt
from minirt.compile.kernels.cache import entries
from minirt.compile.kernels.cache.key import Fingerprint
from minirt.native.loader import disk_cache, sources

SCRIPT = (
    COUNT_COMPILATIONS
    + """
import numpy as np, minirt as mrt
import helpers

SCALE, TABLE = {scale}, np.array([{entry}, 0.0])

def make(offset):
    return lambda x: mrt.psum(helpers.bump(x[0]) * SCALE + TABLE[0] + offset)

mrt.set_default_client(mrt.Client(2))
cell = {{"mrt": mrt}}
exec(compile("def same(x): return x", "<cell " + str(id(cell)) + ">", "exec"), cell)
result = mrt.pmap(make({offset}), {options})(mrt.pmap(cell["same"])(np.ones((2, 1))))
print(result[0], "compiled" if emitted else "cached")
"""
)


class Project:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"

    def write(self, scale=1, entry=0, offset=0, bump=0, options=""):
        (self.folder / "helpers.py").write_text(f"def bump(x):\n    return x + {bump}\n")
        script = SCRIPT.format(scale=scale, entry=entry, offset=offset, options=options)
        (self.folder / "main.py").write_text(script)

    def run(self, **variables):
        environment = os.environ | {"MINIRT_CACHE_DIR": str(self.cache)} | variables
        done = run_python("-B", self.folder / "main.py", env=environment)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    """Four cold processes at once."""
    project = Project(tmp_path_factory.mktemp("cold"))
    project.write()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        printed = list(pool.map(lambda _: project.run(), range(4)))
    assert {line.split()[0] for line in printed} == {"2.0"}
    return project


@pytest.fixture
def project(warmed, tmp_path):
    shutil.copytree(warmed.folder, tmp_path, dirs_exist_ok=True)
    return Project(tmp_path)


def test_a_second_process_compiles_nothing(project):
    before = sorted(project.cache.iterdir())
    assert project.run() == "2.0 cached"
    assert sorted(project.cache.iterdir()) == before


@pytest.mark.parametrize(
    ("change", "result"),
    [
        ({"bump": 1}, 4.0),
        ({"scale": 3}, 6.0),
        ({"entry": 4}, 10.0),
        ({"offset": 5}, 12.0),
        ({"options": "fastmath=True"}, 2.0),
    ],
    ids=str,
)
def test_a_change_gives_new_code(project, change, result):
    project.write(**change)
    assert project.run() == f"{result} compiled"


@pytest.mark.parametrize(
    "change",
    [
        "numba.__version__ = '0.68.99'",
        "object_code.cpu_description = lambda: ('another', 'cpu', '')",
        "sources.TEXTS[min(sources.TEXTS)] += b'pass'",
        "os.environ['NUMBA_BOUNDSCHECK'] = '1'",
    ],
)
def test_the_toolchain_is_in_every_key(change):
    done = run_script(f"""
        import os, numba
        from minirt.compile.kernels.cache import entries, key
        from minirt.native.loader import object_code, sources
        {change}
        print(entries.key_for(key.Fingerprint("kernel", (), (), ())))
    """)
    unchanged = entries.key_for(Fingerprint("kernel", (), (), ()))
    assert len(done.stdout.strip()) == len(unchanged)
    assert done.stdout.strip() != unchanged


def test_corrupt_entries_are_rebuilt(project):
    for index, path in enumerate(project.cache.iterdir()):
        data = path.read_bytes()
        path.write_bytes(
            (data[:-9], data[:99] + bytes([data[99] ^ 1]) + data[100:], b"")[index % 3]
        )
    assert project.run() == "2.0 compiled"
    assert project.run() == "2.0 cached"


def test_a_folder_that_cannot_be_written_is_no_error(project):
    assert project.run(MINIRT_CACHE_DIR=str(project.folder / "main.py" / "cache")) == "2.0 compiled"


def test_the_least_recently_used_entries_go(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIRT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3500)
    for age, key in enumerate("abc"):
        disk_cache.write(key, bytes(1000))
        os.utime(tmp_path / f"{key}.minirt", (age, age))
    assert disk_cache.read("a")
    disk_cache.write("d", bytes(1000))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "d"]


def test_a_kernel_that_holds_an_address_is_not_saved():
    source = textwrap.dedent("""
        import sys, numpy as np, minirt as mrt
        LARGE = np.full(200_000, float(sys.argv[1]))
        print(float(mrt.kernel(lambda at: LARGE[at])(5)))
    """)
    assert [run_python("-c", source, value).stdout for value in (1, 2)] == ["1.0\n", "2.0\n"]


def test_a_change_within_one_process_gives_new_code():
    table = np.zeros(2)
    for value in (1.0, 2.0):
        table[1] = value
        assert float(mrt.kernel(lambda at: table[at])(1)) == value


def test_each_folder_that_a_cache_key_names_exists():
    named = []
    for text in sources.TEXTS.values():
        for given in re.findall(r"(?:\bfolders=|sources\.digest\()\((.*?)\)", text.decode(), re.S):
            for item in filter(None, map(str.strip, given.split(","))):
                constant = re.search(rf"^{re.escape(item)} = (.*)", text.decode(), re.M)
                named.append(ast.literal_eval(constant[1] if constant else item))
    assert {"native/loader", "native/language"} <= {*named}
    assert [name for name in named if not (Path(mrt.__file__).parent / name).exists()] == []


def test_a_cached_kernel_that_pads_and_scans_starts_without_the_array_compiler():
    script = """
import sys, numpy as np, minirt as mrt
def kernel(x): return np.pad(np.cumsum(x, axis=0), 1)
x = np.arange(6.0).reshape(2, 3)
np.testing.assert_array_equal(mrt.kernel(kernel)(x), kernel(x))
print("minirt.compile.lowering.stages" in sys.modules)
"""
    runs = [run_python("-c", script) for _ in range(2)]
    assert runs[1].stdout == "False\n", runs[0].stderr + runs[1].stderr
