"""Sphinx's settings for `make docs`.

The source folder is the repository's root, so that a link means the same on the site as it does on GitHub.
"""

import sys
from pathlib import Path

from ironmargin import __version__

sys.path.insert(0, str(Path(__file__).parent / "_site"))

project = "ironmargin"
release = __version__
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build", "runs", "src", "studies", "tests"]  # so that they are not even walked

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx_copybutton",
    "navigation",
    "reference",
]

myst_heading_anchors = 4  # the same anchors as GitHub's
myst_enable_extensions = ["deflist"]  # for generated pages only, since GitHub has no such lists
smartquotes = False  # they would turn --flag into a dash
default_role = "py:obj"
add_module_names = False
autosummary_generate = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give shapes, which say more
autodoc_preserve_defaults = True
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"
copybutton_prompt_text = r">>> |\.\.\. "
copybutton_prompt_is_regexp = True

html_theme = "furo"
html_title = f"ironmargin {release}"
html_static_path = ["_site/static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False
