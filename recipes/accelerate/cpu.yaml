# Two processes on one machine with no GPU. Accelerate's MULTI_CPU needs MPI to start them. MULTI_GPU starts
# them with torchrun, and lora-ens joins them over gloo when it finds no GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
main_process_ip: 127.0.0.1
mixed_precision: "no"
