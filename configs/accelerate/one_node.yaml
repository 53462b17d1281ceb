# Eight GPUs of one machine. Pass --num_processes for another number.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # BIMIM chooses the precision: see --precision
use_cpu: false
