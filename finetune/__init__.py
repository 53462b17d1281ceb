"""Training on labels, and what a trained model is used for."""
