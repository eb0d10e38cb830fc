"""Sphinx's settings. `make docs` builds the manual, and the API reference from the docstrings."""

import re
from pathlib import Path

import numpy as np

project = "minirt"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
default_role = "code"
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
autodoc_type_aliases = {name: name for name in ("ArrayLike", "DTypeLike")}
maximum_signature_line_length = 100

_MANUAL = "".join(page.read_text() for page in Path(__file__).parent.glob("[gr]*/*.md"))
_PUBLIC = {*re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", _MANUAL))), *dir(np.ndarray)}


def _skip_private(_app, what, name, member, skip, _options):
    """A class's attribute is public if the manual names it, or if NumPy's arrays have it."""
    home = getattr(getattr(member, "__wrapped__", member), "__module__", None)
    is_numpys = str(home).startswith("numpy")
    return skip or is_numpys or (what == "class" and name not in _PUBLIC)


def setup(app):
    app.connect("autodoc-skip-member", _skip_private)
