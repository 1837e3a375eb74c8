#pragma once

// Arm's baseline has the vector instructions that we need; x86's does not.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__) && \
    !defined(__SANITIZE_THREAD__)
#define PYTORCH_MPI_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define PYTORCH_MPI_VECTORIZED
#endif
