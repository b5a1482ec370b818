#include "kernels/cuda/gemm/cublaslt_gemm.h"

#include <algorithm>
#include <memory>

// cuBLASLt's matrices are column-major, so each row-major operand is transposed, and it computes
//   output [outputs x rows] = transpose(weights [inputs x outputs]) * input [inputs x rows].

namespace caravan::cuda {
namespace {

constexpr uint64_t kWorkspaceBytes = 32 << 20;  // NVIDIA's recommendation for Hopper.

absl::Status CheckCublas(cublasStatus_t status, absl::string_view operation) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("cuBLASLt: ", operation, ": ", cublasLtGetStatusString(status)));
}

// Calls a function whose first parameter receives a new handle.
absl::Status CreateHandle(auto& handle, auto create_function, auto... arguments) {
  return CheckCublas(create_function(std::out_ptr(handle), arguments...), "creating a handle");
}

absl::Status SetDescriptorAttribute(cublasLtMatmulDesc_t descriptor,
                                    cublasLtMatmulDescAttributes_t attribute, auto value) {
  return CheckCublas(cublasLtMatmulDescSetAttribute(
                         descriptor, attribute, static_cast<const void*>(&value), sizeof(value)),
                     "describing the GEMM");
}

}  // namespace

absl::Status CublasLtGemm::InitializeLibrary(DeviceArena& arena) {
  ASSIGN_OR_RETURN(workspace_, arena.Allocate<std::byte>(kWorkspaceBytes));
  RETURN_IF_ERROR(CreateHandle(library_, cublasLtCreate));

  RETURN_IF_ERROR(CreateHandle(preference_, cublasLtMatmulPreferenceCreate));
  const auto set_preference = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    return CheckCublas(
        cublasLtMatmulPreferenceSetAttribute(preference_.get(), attribute, &value, sizeof(value)),
        "setting a preference");
  };
  RETURN_IF_ERROR(set_preference(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes));
  // The other schemes would round partial sums to the output's type.
  const uint32_t reduction_scheme_mask =
      deterministic_ ? CUBLASLT_REDUCTION_SCHEME_NONE : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  return set_preference(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction_scheme_mask);
}

absl::Status CublasLtGemm::RunGemm(Tensor<Bf16> input, const Matrix& weights, Output output,
                                   HeuristicChoice choice) {
  input.num_columns = weights.num_inputs;
  return RunProblem(Operands::kBf16, input.Cast<void>(), weights, output, choice);
}

absl::Status CublasLtGemm::RunGemm(Fp8Tensor input, const Matrix& weights, Output output,
                                   HeuristicChoice choice) {
  const Operands operands = input.scales == nullptr ? Operands::kFp8 : Operands::kScaledFp8;
  if (operands == Operands::kScaledFp8) {
    ASSIGN_OR_RETURN(auto* const descriptor, GetDescriptor(operands));
    RETURN_IF_ERROR(SetDescriptorAttribute(descriptor, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                                           weights.format.scales));
    RETURN_IF_ERROR(
        SetDescriptorAttribute(descriptor, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, input.scales));
  }
  input.codes.num_columns = weights.format.num_stored_inputs;
  return RunProblem(operands, input.codes.Cast<void>(), weights, output, choice);
}

absl::Status CublasLtGemm::RunProblem(Operands operands, Tensor<void> input, const Matrix& weights,
                                      Output output, HeuristicChoice choice) {
  const Problem problem = {.operands = operands,
                           .num_rows = input.num_rows,
                           .num_inputs = input.num_columns,
                           .num_outputs = weights.num_outputs,
                           .input_stride = input.stride,
                           .output_stride = output.stride,
                           .output_type = output.type};
  absl::Status status = LaunchMatmul(problem, input.data, weights.data, output, choice);
  if (status.ok()) return status;
  return WithContext(absl::StrFormat("GEMM with M=%d, N=%d, K=%d", problem.num_rows,
                                     problem.num_outputs, problem.num_inputs),
                     status);
}

absl::Status CublasLtGemm::LaunchMatmul(const Problem& problem, const void* input,
                                        const void* weights, Output output,
                                        HeuristicChoice choice) {
  ASSIGN_OR_RETURN(Plan* const plan, GetPlan(problem));
  const auto launch_matmul = [&](const cublasLtMatmulAlgo_t& algorithm) {
    const float alpha = 1;
    const float beta = output.accumulates ? 1 : 0;
    return cublasLtMatmul(library_.get(), plan->descriptor, &alpha, weights, plan->weights.get(),
                          input, plan->input.get(), &beta, output.data, plan->output.get(),
                          output.data, plan->output.get(), &algorithm, workspace_, kWorkspaceBytes,
                          stream_);
  };
  if (const auto entry = plan->algorithms.find(choice); entry != plan->algorithms.end()) {
    return CheckCublas(launch_matmul(entry->second), "launching the GEMM");
  }

  // An algorithm that was chosen for another number of rows may not support problem.num_rows, and
  // only a launch detects that reliably.
  ASSIGN_OR_RETURN(cublasLtMatmulAlgo_t algorithm, GetHeuristic(problem, choice));
  cublasLtMatmulHeuristicResult_t result{};
  cublasStatus_t status = cublasLtMatmulAlgoCheck(
      library_.get(), plan->descriptor, plan->weights.get(), plan->input.get(), plan->output.get(),
      plan->output.get(), &algorithm, &result);
  if (result.workspaceSize > kWorkspaceBytes) status = CUBLAS_STATUS_NOT_SUPPORTED;
  if (status == CUBLAS_STATUS_SUCCESS) status = launch_matmul(algorithm);
  if (status != CUBLAS_STATUS_SUCCESS) {
    ASSIGN_OR_RETURN(algorithm,
                     GetHeuristic(problem, deterministic_ ? kReferenceChoice
                                                          : HeuristicChoice{problem.num_rows}));
    status = launch_matmul(algorithm);
  }
  plan->algorithms[choice] = algorithm;
  return CheckCublas(status, "launching the GEMM");
}

absl::StatusOr<cublasLtMatmulDesc_t> CublasLtGemm::GetDescriptor(Operands operands) {
  if (const auto entry = descriptors_.find(operands); entry != descriptors_.end()) {
    return entry->second.get();
  }
  Descriptor descriptor;
  RETURN_IF_ERROR(
      CreateHandle(descriptor, cublasLtMatmulDescCreate, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  RETURN_IF_ERROR(
      SetDescriptorAttribute(descriptor.get(), CUBLASLT_MATMUL_DESC_TRANSA, int32_t{CUBLAS_OP_T}));
  if (operands != Operands::kBf16) {
    // The tensor cores' partial sums are not periodically added to separate fp32 accumulators.
    RETURN_IF_ERROR(
        SetDescriptorAttribute(descriptor.get(), CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1}));
  }
  if (operands == Operands::kScaledFp8) {
    for (const auto attribute :
         {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE}) {
      RETURN_IF_ERROR(SetDescriptorAttribute(descriptor.get(), attribute,
                                             int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F}));
    }
  }
  return (descriptors_[operands] = std::move(descriptor)).get();
}

absl::StatusOr<CublasLtGemm::Plan*> CublasLtGemm::GetPlan(const Problem& problem) {
  if (const auto entry = plans_.find(problem); entry != plans_.end()) return &entry->second;
  Plan plan;
  ASSIGN_OR_RETURN(plan.descriptor, GetDescriptor(problem.operands));
  const cudaDataType type = problem.operands == Operands::kBf16 ? CUDA_R_16BF : CUDA_R_8F_E4M3;
  RETURN_IF_ERROR(CreateHandle(plan.weights, cublasLtMatrixLayoutCreate, type, problem.num_inputs,
                               problem.num_outputs, problem.num_inputs));
  RETURN_IF_ERROR(CreateHandle(plan.input, cublasLtMatrixLayoutCreate, type, problem.num_inputs,
                               problem.num_rows, problem.input_stride));
  RETURN_IF_ERROR(CreateHandle(plan.output, cublasLtMatrixLayoutCreate, problem.output_type,
                               problem.num_outputs, problem.num_rows, problem.output_stride));
  return &plans_.emplace(problem, std::move(plan)).first->second;
}

// `choice.heuristic_index` is clamped to the last heuristic.
absl::StatusOr<cublasLtMatmulAlgo_t> CublasLtGemm::GetHeuristic(Problem problem,
                                                                HeuristicChoice choice) {
  constexpr char kOperation[] = "finding an algorithm";
  problem.num_rows = choice.num_rows;
  ASSIGN_OR_RETURN(Plan* const plan, GetPlan(problem));
  if (plan->heuristics.empty()) {
    std::vector<cublasLtMatmulHeuristicResult_t> results(kNumHeuristics);
    int num_results = 0;
    RETURN_IF_ERROR(CheckCublas(
        cublasLtMatmulAlgoGetHeuristic(library_.get(), plan->descriptor, plan->weights.get(),
                                       plan->input.get(), plan->output.get(), plan->output.get(),
                                       preference_.get(), kNumHeuristics, results.data(),
                                       &num_results),
        kOperation));
    results.resize(num_results);
    std::erase_if(results,
                  [](const auto& result) { return result.state != CUBLAS_STATUS_SUCCESS; });
    if (results.empty()) return CheckCublas(CUBLAS_STATUS_NOT_SUPPORTED, kOperation);
    plan->heuristics = std::move(results);
  }
  return plan->heuristics[std::min<size_t>(choice.heuristic_index, plan->heuristics.size() - 1)]
      .algo;
}

}  // namespace caravan::cuda
