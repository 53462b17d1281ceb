"""From a model and imagery to predictions."""
