# Fails if ptxas reported local memory, which includes register spills, for a kernel in OBJECT_FILES.
# save_ptxas_log.sh writes the logs.

foreach(object_file IN LISTS OBJECT_FILES)
  file(READ ${object_file}.log log)
  string(REGEX MATCHALL "Function properties for [^\n]+\n[^\n]+" reports "${log}")
  if(NOT reports)
    message(SEND_ERROR "${object_file}.log reports no kernel")
  endif()
  # Matches attention's mangled kHeadSize. The accumulators of 256 columns do not fit in registers.
  list(FILTER reports EXCLUDE REGEX "Attention.*ELi256E")
  list(FILTER reports EXCLUDE REGEX " 0 bytes stack frame, 0 bytes spill stores")
  # CUDA's sine and cosine reduce large arguments in an array on the stack.
  list(FILTER reports EXCLUDE REGEX "RopeTableKernel.* 0 bytes spill stores")
  foreach(report IN LISTS reports)
    message(SEND_ERROR "${report}")
  endforeach()
endforeach()
