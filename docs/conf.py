"""Sphinx settings. `make docs` builds the manual into `docs/_build`."""

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util import logging

import numkern

project = "numkern"
release = numkern.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
default_role = "py:obj"
autodoc_typehints = "none"  # the docstrings say more than the annotations can
autodoc_member_order = "bysource"
napoleon_google_docstring = False
napoleon_preprocess_types = False
html_show_copyright = False
html_theme_options = {"page_width": "1100px", "body_max_width": "none"}


def link_pages(app: Sphinx, doctree: nodes.document, page: str) -> None:
    """Pages link to `other.rst`, which works on a forge. Here that becomes the built page."""
    for link in doctree.findall(nodes.reference):
        path, hash_sign, anchor = link.get("refuri", "").partition("#")
        if path.endswith(".rst") and "://" not in path:
            if (target := path.removesuffix(".rst")) not in app.env.found_docs:
                logging.getLogger(__name__).warning("there is no page %s", path, location=link)
            link["refuri"] = app.builder.get_relative_uri(page, target) + hash_sign + anchor


def setup(app: Sphinx) -> None:
    app.connect("doctree-resolved", link_pages)
