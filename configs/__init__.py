"""Recipes as YAML, one directory for each command."""
