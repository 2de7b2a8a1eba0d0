find_program(NIBBLE_GRPC_PLUGIN grpc_cpp_plugin REQUIRED)

# Compiles one .proto of this folder, with its services, into a library.
function(nibble_proto_library name proto)
  string(REGEX REPLACE "\\.proto$" "" stem ${CMAKE_CURRENT_BINARY_DIR}/${proto})
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out ${CMAKE_CURRENT_BINARY_DIR}
            --grpc_out ${CMAKE_CURRENT_BINARY_DIR} --plugin=protoc-gen-grpc=${NIBBLE_GRPC_PLUGIN}
            ${proto}
    DEPENDS ${proto})
  add_library(${name} STATIC ${stem}.pb.cc ${stem}.grpc.pb.cc)
  target_include_directories(${name} SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${name} PUBLIC protobuf::libprotobuf PkgConfig::GRPC)
endfunction()

nibble_proto_library(nibble_proto nibble/v1/inference.proto)
nibble_proto_library(nibble_health_proto grpc/health/v1/health.proto)
nibble_proto_library(nibble_reflection_v1_proto grpc/reflection/v1/reflection.proto)
nibble_proto_library(nibble_reflection_proto grpc/reflection/v1alpha/reflection.proto)
target_link_libraries(nibble_reflection_proto PUBLIC nibble_reflection_v1_proto)
