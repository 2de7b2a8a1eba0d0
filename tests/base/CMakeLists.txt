nibble_test(base_test SOURCES host_limits_test.cc thread_pool_test.cc DEPS nibble_base)
