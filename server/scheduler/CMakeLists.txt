nibble_library(nibble_scheduler
  SOURCES acceptance.cc draft_policy.cc mask_task.cc page_pool.cc prefix_key.cc request.cc
          scheduler.cc scheduler_audit.cc scheduler_drafts.cc scheduler_masks.cc scheduler_prompts.cc
          scheduler_snapshots.cc sequence.cc sequence_pages.cc sequence_state.cc snapshots.cc
          step_budget.cc step_costs.cc image_encoder.cc
  DEPS nibble_base nibble_grammar nibble_log nibble_seam absl::flat_hash_map absl::hash absl::span
       OpenSSL::Crypto)
