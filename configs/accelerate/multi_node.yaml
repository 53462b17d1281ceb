# Two machines with eight GPUs each. Every machine passes its own --machine_rank, and all the same --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # BIMIM chooses the precision: see --precision
use_cpu: false
