# Assembles an importable package in the build directory, for PYTHONPATH=build/python: links to the
# sources and the binary, and the generated stubs.

set(package_dir ${CMAKE_CURRENT_BINARY_DIR}/caravan)
file(MAKE_DIRECTORY ${package_dir}/v1 ${package_dir}/_native/bin)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/caravan
  caravan/*.py caravan/py.typed)
foreach(source IN LISTS sources)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/caravan/${source} ${package_dir}/${source} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/caravan ${package_dir}/_native/bin/caravan SYMBOLIC)

# Unlike the code from grpcio-tools, Debian's does not require the newest protobuf and grpcio.
foreach(name control inference)
  set(proto ${PROJECT_SOURCE_DIR}/proto/caravan/v1/${name}.proto)
  set(stem ${package_dir}/v1/${name}_pb2)
  add_custom_command(
    OUTPUT ${stem}.py ${stem}.pyi ${stem}_grpc.py
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto --python_out . --pyi_out .
            --grpc_out . --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_python_plugin> ${proto}
    DEPENDS ${proto})
  list(APPEND stubs ${stem}.py)
endforeach()
add_custom_target(caravan_python_stubs DEPENDS ${stubs})
add_dependencies(caravan caravan_python_stubs)
