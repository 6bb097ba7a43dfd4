"""Shows a sentence from the middle of a cell."""

import sys

from labkit.views import html


def show(text: str, tone: html.Tone) -> None:
    if "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
        from IPython.display import publish_display_data

        publish_display_data({"text/plain": text, "text/html": html.notice(text, tone)})
    else:
        print(text)
