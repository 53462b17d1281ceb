"""File and iteration utilities without model dependencies."""
