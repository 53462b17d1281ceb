"""Labelled data: classes, targets and splits."""
