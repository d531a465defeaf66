"""A Sphinx extension that keeps directives out of sight of those who read the pages as plain Markdown.

A page writes a paragraph for those readers, and then its directives in an HTML comment, which viewers hide.
"""

import re

_PARAGRAPH_AND_COMMENT = re.compile(
    r"^(?:.+\n)+\n<!-- In the built manual, this replaces the paragraph above\.\n(?P<directives>(?:.*\n)*?)-->$",
    re.MULTILINE,
)


def reveal_directives(app, page, source):
    source[0] = _PARAGRAPH_AND_COMMENT.sub(r"\g<directives>", source[0])


def setup(app):
    app.connect("source-read", reveal_directives)
