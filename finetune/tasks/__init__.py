"""One class for each fine-tuning task."""
