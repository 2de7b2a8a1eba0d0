nibble_library(nibble_metrics SOURCES metrics.cc DEPS nibble_base prometheus-cpp::core)
