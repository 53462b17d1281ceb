"""Finds locations to label: those that would improve a model most, and those that resemble given points."""
