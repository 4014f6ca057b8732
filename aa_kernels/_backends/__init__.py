"""The kernels of each device, and the choice among them."""
