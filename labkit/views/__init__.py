"""Pieces of text and HTML. The HTML comes from the Jinja templates in `templates/`."""
