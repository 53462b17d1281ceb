"""Task-specific networks: for hyperspectral cubes, and for optical imagery with a second source."""
