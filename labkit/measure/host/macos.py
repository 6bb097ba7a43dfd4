"""macOS."""

from labkit.measure.host.base import System


class MacOS(System):
    name = "macOS"
    job_variables = {"GLOO_SOCKET_IFNAME": "lo0"}
    shows_others_uss = False
