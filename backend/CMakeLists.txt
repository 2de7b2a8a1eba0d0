nibble_library(nibble_capacity SOURCES capacity.cc DEPS nibble_base)

add_subdirectory(checkpoint)
add_subdirectory(model)
add_subdirectory(runtime)
add_subdirectory(cpu)
add_subdirectory(cuda)

nibble_library(nibble_backend SOURCES load.cc survey.cc
               DEPS nibble_backend_cpu nibble_backend_cuda nibble_kernels_cuda_host)
