"""Studies: tables of runs over several seeds."""
