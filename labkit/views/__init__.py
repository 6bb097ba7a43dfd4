"""`Results` as text, and as HTML from the Jinja templates in `templates/`."""
