"""Sphinx's settings. The notebooks are shown with the outputs that they were committed with."""

import tdfunc

project, release = "tdfunc", tdfunc.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme, html_show_copyright = "furo", False
default_role = "code"
nb_execution_mode = "off"
myst_heading_anchors = 3
myst_enable_extensions = ["dollarmath"]
autodoc_member_order = "bysource"
autodoc_typehints = "signature"
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 88
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
