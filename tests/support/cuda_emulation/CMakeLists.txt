find_package(Boost REQUIRED COMPONENTS context)

add_library(cuda_emulation STATIC
  copies.cc cublas.cc device.cc guarded_memory.cc nccl.cc primitives.cc statistics.cc streams.cc
  threads.cc)
# The instrumentation that counts loads is incompatible with the sanitizers.
if(CARAVAN_SANITIZE)
  target_compile_definitions(cuda_emulation PRIVATE CARAVAN_COUNTS_LOADS=0)
else()
  target_compile_definitions(cuda_emulation PRIVATE CARAVAN_COUNTS_LOADS=1)
endif()
target_include_directories(cuda_emulation SYSTEM PUBLIC include)
target_link_libraries(cuda_emulation PRIVATE Boost::context caravan_base)
target_compile_options(cuda_emulation PRIVATE -O3)
set_target_properties(cuda_emulation PROPERTIES POSITION_INDEPENDENT_CODE ON)
if(CARAVAN_SANITIZE MATCHES address)
  # A fiber outlives the thread that started it, and ASan frees that thread's fake stack on exit.
  set_source_files_properties(threads.cc PROPERTIES COMPILE_OPTIONS --param=asan-use-after-return=0)
endif()
