"""What every op shares: options, checks, geometry, layouts, and the path to a kernel."""
