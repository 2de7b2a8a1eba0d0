# Optimized, unlike other test code: the random runs spend most of their time in it.
nibble_library(nibble_fake_backend SOURCES fake_backend.cc fake_model.cc DEPS nibble_scheduler)
