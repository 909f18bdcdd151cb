"""Sphinx settings. `scripts/docs` builds the site."""

import sys
from pathlib import Path

import safeops

sys.path.insert(0, str(Path(__file__).parent.parent))

project = html_title = "safeops"
release = safeops.__version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "docs.extension",
]
exclude_patterns = ["_build"]
myst_heading_anchors = 3
# Dashes only: curly quotes would change the error messages that titles quote.
smartquotes_action = "D"

default_role = "code"
autodoc_typehints = "none"
autosummary_generate = False
napoleon_custom_sections = [("Edges", "returns_style")]
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False
