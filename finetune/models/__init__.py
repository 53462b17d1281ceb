"""Task models: heads, task-specific networks and their construction."""
