# The seam between the scheduler and a device.
nibble_library(nibble_seam
  SOURCES capacity.cc
  DEPS nibble_base nibble_kernels_spec)

add_subdirectory(checkpoint)
add_subdirectory(model)
add_subdirectory(runtime)
add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(open)
