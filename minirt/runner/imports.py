"""Load the modules beside a script in their rewritten form."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType

from minirt.runner.rewriting import Rewriter


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, rewriter: Rewriter) -> None:
        super().__init__(name, path)
        self._rewriter = rewriter

    def get_code(self, fullname: str) -> CodeType | None:
        """Rewritten code is never cached, as plain Python would pick it up."""
        return self._rewriter.compiled(self.get_data(self.path), self.path)


class _Finder:
    def __init__(self, folder: str, rewriter: Rewriter) -> None:
        self._folder, self._rewriter = folder, rewriter

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        package = name.partition(".")[0]
        stem = os.path.join(self._folder, package)
        is_there = os.path.isdir(stem) or os.path.isfile(stem + ".py")
        if not is_there or package in ("minirt", "numpy"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        if spec.loader.path.startswith((stem + os.sep, stem + ".py")):
            spec.loader = _Loader(name, spec.loader.path, self._rewriter)
        return spec


def redirect_beside(folder: str, rewriter: Rewriter) -> None:
    """For the modules and packages in `folder`, but not for an environment that lies below it."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(folder, rewriter))
