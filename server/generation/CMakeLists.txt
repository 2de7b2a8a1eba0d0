nibble_library(nibble_generation
  SOURCES adapter_admission.cc adapter_files.cc adapter_folder.cc adapter_places.cc answer.cc
          answer_budget.cc answer_text.cc chat.cc compiler_cache.cc generation.cc generator.cc
          in_flight_limiter.cc prompt_images.cc random.cc reasoning_budget.cc request.cc request_log.cc
          request_memory.cc served_model.cc text_scores.cc text_stage.cc
  DEPS nibble_base nibble_checkpoint nibble_engine nibble_grammar nibble_guard nibble_image
       nibble_log nibble_metrics nibble_parse nibble_scheduler nibble_seam nibble_template nibble_text)
