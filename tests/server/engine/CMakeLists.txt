# Optimized, unlike other test code: the random runs spend most of their time in it.
nibble_library(nibble_fake_backend
  SOURCES fake_backend.cc fake_backend_checks.cc fake_model.cc fake_tower.cc
  DEPS nibble_scheduler)

nibble_test(engine_test
  SOURCES batching_test.cc draft_policy_test.cc drafts_test.cc engine_test.cc images_test.cc
          large_steps_test.cc parts_test.cc preemption_test.cc random_runs_test.cc rig.cc
          states_test.cc windows_test.cc
  DEPS nibble_engine nibble_fake_backend)
