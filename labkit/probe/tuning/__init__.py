"""`labkit tune` inside a job: protect its files, time its steps, hold it, and read trial loaders."""


def install() -> None:
    from . import files, flags, observer, trials

    for part in (files, flags, observer, trials):
        part.install()
