nibble_test(jinja_test SOURCES template_test.cc DEPS nibble_jinja)
