"""Devices and ranks: precision, compilation, CUDA graphs, collectives, transfers and inference."""
