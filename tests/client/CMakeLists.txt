nibble_test(client_test
  SOURCES chat_test.cc client_test.cc command_test.cc scripted_server.cc
  DEPS nibble_command)
