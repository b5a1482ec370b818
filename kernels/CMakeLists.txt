add_library(caravan_quantization quantization/quantized_matrix.cc quantization/quantizer.cc)
target_link_libraries(caravan_quantization PUBLIC caravan_base caravan_system)
# -O3 vectorizes the loops. Without FMA contraction, the results are identical on every machine.
target_compile_options(caravan_quantization PRIVATE -O3 -ffp-contract=off -fno-trapping-math)
set_target_properties(caravan_quantization PROPERTIES POSITION_INDEPENDENT_CODE ON)

# The part of the adapters that all devices share.
add_library(caravan_adapter_rows adapters.cc)
target_link_libraries(caravan_adapter_rows PUBLIC caravan_base)
set_target_properties(caravan_adapter_rows PROPERTIES POSITION_INDEPENDENT_CODE ON)

add_subdirectory(cuda)

add_library(caravan_kernels
  cpu/adapters/adapter_runner.cc
  cpu/adapters/packed_adapter.cc
  cpu/attention/attention.cc
  cpu/attention/paged_kv_pool.cc
  cpu/attention/plan.cc
  cpu/cpu_device.cc
  cpu/executor.cc
  cpu/gemm/block_packing.cc
  cpu/gemm/linear.cc
  cpu/gemm/packing.cc
  cpu/kernels.cc
  cpu/ops.cc
  cpu/row_ops.cc
  cpu/runtime/arena.cc
  cpu/runtime/communicator.cc
  cpu/runtime/numa.cc
  cpu/runtime/peak_rates.cc
  cpu/sampling.cc
  self_test/comparison.cc
  self_test/random_weights.cc
  self_test/self_test.cc
  self_test/tiny_model.cc)
target_link_libraries(caravan_kernels PUBLIC caravan_adapter_rows caravan_quantization hwy::hwy
  PRIVATE PkgConfig::numa)
# This file includes itself once for each Highway target.
set_source_files_properties(cpu/kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# The compiler may contract a multiply and an add into an FMA for one tile size and not for another,
# which would break batch invariance.
target_compile_options(caravan_kernels PRIVATE -ffp-contract=off)
