"""The commands for imagery and shards."""
