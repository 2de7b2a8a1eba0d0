nibble_library(nibble_metrics
  SOURCES adapter_metrics.cc metrics.cc vllm_names.cc
  DEPS nibble_base nibble_engine nibble_seam prometheus-cpp::core)
