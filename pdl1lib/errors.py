"""Errors that are addressed to the user. Each message names the cause and the fix."""

NO_SPACE = "No space left on device"  # as the system, HDF5 and safetensors all report it
DISK_FULL = "The disk is full. Free some space and run the same command: finished work is kept."


class Pdl1Error(Exception):
    """The command line and notebooks display these without a traceback."""

    def _render_traceback_(self) -> list[str]:
        """IPython displays these lines in place of the traceback."""
        return [f"{type(self).__name__}: {self}"]


class InputError(Pdl1Error):
    """A parameter, table or stored file that cannot be used as it is."""


class SlideError(Pdl1Error):
    """One slide that cannot be used. Processing continues with the other slides."""


class StaleError(Pdl1Error):
    """A notebook needs a result that is missing or out of date."""


class IncompleteRunError(Pdl1Error):
    """A notebook's cell ran although an earlier cell failed or did not run."""


class CollapseError(Pdl1Error):
    """A model gives the same output whatever its input."""
