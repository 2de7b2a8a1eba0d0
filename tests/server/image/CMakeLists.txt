nibble_test(image_test SOURCES image_test.cc DEPS nibble_image nibble_json nibble_scheduler)
