find_package(benchmark CONFIG REQUIRED)
add_custom_target(benchmarks)

add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(grammar)
add_subdirectory(text)
