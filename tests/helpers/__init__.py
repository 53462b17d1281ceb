"""Synthetic data, servers and job definitions that tests share."""
