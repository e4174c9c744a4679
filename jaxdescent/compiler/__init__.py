"""A traced step, as loops in LLVM or CUDA C. It knows nothing of training."""
