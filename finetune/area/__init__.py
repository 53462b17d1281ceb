"""Areas of a class map, reference samples, and the stratified estimate."""
