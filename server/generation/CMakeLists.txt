nibble_library(nibble_generation
  SOURCES admission.cc answer.cc generation.cc generator.cc request.cc request_log.cc
          served_model.cc text_stage.cc
  DEPS nibble_engine nibble_text nibble_metrics spdlog::spdlog)
