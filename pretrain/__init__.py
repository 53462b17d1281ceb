"""Masked pretraining on shards."""
