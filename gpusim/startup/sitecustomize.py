"""Python runs this at start-up when its folder is on PYTHONPATH, as `python -m gpusim` arranges."""

from gpusim.activation import activate

activate()
