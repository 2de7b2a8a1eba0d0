nibble_library(nibble_rpc
  SOURCES callers.cc generate_call.cc health_service.cc inference_service.cc listener.cc messages.cc
          read_deadline.cc reflection_service.cc rpc_server.cc whole_answer.cc wire.cc
  DEPS nibble_base nibble_generation nibble_guard nibble_health_proto nibble_log nibble_metrics
       nibble_net nibble_parse nibble_proto nibble_reflection_proto nibble_text spdlog::spdlog)
