# One process for each GPU of one machine. For another number, pass --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
gpu_ids: all
mixed_precision: bf16
