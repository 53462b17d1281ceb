"""Encoders, their band embeddings and the masked autoencoder."""
