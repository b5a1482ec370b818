#pragma once

// Replaces NVIDIA's header: the part of NCCL that Caravan uses. See nccl.cc.

#include <cuda_runtime.h>

enum ncclResult_t {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInvalidArgument,
  ncclInProgress,
};

enum ncclDataType_t { ncclFloat32 };
enum ncclRedOp_t { ncclSum };

using ncclComm_t = struct EmulatedComm*;

const char* ncclGetErrorString(ncclResult_t result);
const char* ncclGetLastError(ncclComm_t comm);
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int num_ranks, const int* devices);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error);
ncclResult_t ncclCommAbort(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclAllReduce(const void* source, void* destination, size_t num_elements,
                           ncclDataType_t type, ncclRedOp_t operation, ncclComm_t comm,
                           cudaStream_t stream);
ncclResult_t ncclAllGather(const void* source, void* destination, size_t num_elements_per_rank,
                           ncclDataType_t type, ncclComm_t comm, cudaStream_t stream);
