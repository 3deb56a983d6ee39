"""Work that stays on a device: each CUDA kernel's launch, its torch twin and its check."""
