set(protos
  caravan/v1/control
  caravan/v1/inference
  grpc/health/v1/health
  trtllm/service
)

foreach(proto ${protos})
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${proto})
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR}
            --cpp_out ${CMAKE_CURRENT_BINARY_DIR} --grpc_out ${CMAKE_CURRENT_BINARY_DIR}
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
            ${CMAKE_CURRENT_SOURCE_DIR}/${proto}.proto
    DEPENDS ${proto}.proto)
  list(APPEND message_sources ${stem}.pb.cc)
  list(APPEND service_sources ${stem}.grpc.pb.cc)
endforeach()

add_custom_target(caravan_proto_sources DEPENDS ${message_sources})

add_library(caravan_messages ${message_sources})
target_include_directories(caravan_messages SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(caravan_messages PUBLIC protobuf::libprotobuf)
add_dependencies(caravan_messages caravan_proto_sources)
# Each generated file uses the same names for its tables.
set_target_properties(caravan_messages PROPERTIES UNITY_BUILD OFF)

add_library(caravan_proto ${service_sources})
target_link_libraries(caravan_proto PUBLIC caravan_messages gRPC::grpc++)
