"""Tables of runs, for `bimim study`."""
