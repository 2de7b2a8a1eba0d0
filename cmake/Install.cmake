# `cmake --install`, and the Debian package that `cpack` makes of it.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS nibble-server nibble nibble_client nibble_proto)
set(headers ${CMAKE_INSTALL_INCLUDEDIR}/nibble)
install(FILES client/client.h DESTINATION ${headers}/client)
install(FILES base/status.h DESTINATION ${headers}/base)
install(FILES proto/nibble/v1/inference.proto ${PROJECT_BINARY_DIR}/proto/nibble/v1/inference.pb.h
              ${PROJECT_BINARY_DIR}/proto/nibble/v1/inference.grpc.pb.h
        DESTINATION ${headers}/v1)
install(DIRECTORY docs deploy examples TYPE DOC USE_SOURCE_PERMISSIONS PATTERN __pycache__ EXCLUDE)
install(FILES README.md TYPE DOC)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/nibble)
configure_package_config_file(cmake/nibble-config.cmake.in nibble-config.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(nibble-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/nibble-config.cmake
              ${PROJECT_BINARY_DIR}/nibble-config-version.cmake
        DESTINATION ${package_folder})

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The nibble maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Inference server for quantized language models")
set(CPACK_PACKAGE_DESCRIPTION "It serves Hugging Face checkpoints over gRPC and OpenAI's HTTP API.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
# For find_package(nibble).
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libabsl-dev, libgrpc++-dev, libprotobuf-dev, pkgconf")
include(CPack)
