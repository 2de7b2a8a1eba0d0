if(NIBBLE_HAS_CUDA)
  set(sources dense_network.cc fused_attention.cc fused_block.cc fused_blocks.cc fused_feed_forward.cc fused_recurrence.cc
              load.cc stacked_projection.cc)
else()
  set(sources absent.cc)
endif()
nibble_library(nibble_backend_cuda
  SOURCES fusable.cc profile.cc ${sources}
  DEPS nibble_base nibble_kernels_cuda nibble_kernels_cuda_host nibble_kernels_spec nibble_model
       nibble_runtime nibble_seam spdlog::spdlog)
